"""Plays an episode on an OpenAI-compatible server, which renders the chat and parses the calls itself."""

import json
import re
from contextlib import closing
from dataclasses import replace

from stillhouse.core.data.chat.responses import PARSE_ERRORS, Response, checked_call
from stillhouse.core.data.chat.template import with_function
from stillhouse.core.data.rows.types import Message
from stillhouse.core.episodes.dialogue import Dialogue
from stillhouse.core.episodes.episode import Episode
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.inference.served.chat import ChatPrompt, ChatSampler, TextCompletion
from stillhouse.core.inference.served.client import RefusedError
from stillhouse.core.utils.background import in_background
from stillhouse.core.utils.errors import UserError, first_line

CONTEXT_IS_FULL = re.compile(r"context (length|size|window)|max_model_len|maximum model length")


def _response(completion: TextCompletion, first_number: int) -> Response:
    """Returns a server's turn. Its calls are numbered from `first_number`, since a server's own ids are random."""
    message: Message = {"role": "assistant", "content": completion.text}
    if completion.truncated or not completion.tool_calls:
        return Response(message)
    try:
        numbered = enumerate(completion.tool_calls, first_number)
        calls = [{"id": f"call{number:05}"} | checked_call(call) for number, call in numbered]
    except PARSE_ERRORS as error:
        return Response(message, fault=first_line(error))
    return Response(message | {"tool_calls": calls})


def _as_sent(message: Message) -> Message:
    """OpenAI's API takes a call's arguments as JSON text."""
    if not message.get("tool_calls"):
        return message
    calls = [
        with_function(call, arguments=json.dumps(checked_call(call)["function"]["arguments"], ensure_ascii=False))
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def play_on_server(toolbox: Toolbox, sampler: ChatSampler, prompt: ChatPrompt, seed: tuple[int, ...]) -> Episode:
    """Returns an episode without tokens: only its outcome, and whether its last turn was cut."""
    if not prompt.is_chat:
        raise UserError("An episode is a chat, so it needs the server's template. Unset data.chat_template")
    # A server refuses a tool's message that answers no call.
    with closing(Dialogue(toolbox, prompt.chat.opening, prompt.columns, error_role="user")) as dialogue:
        in_background(dialogue.start()).result()
        outcome = dialogue.outcome
        goes_on = True
        while goes_on:
            chat = replace(dialogue.chat, messages=list(map(_as_sent, outcome.messages)))
            try:
                completion = sampler.complete(replace(prompt, chat=chat), (*seed, outcome.turns))
            except RefusedError as error:
                if not (outcome.turns and CONTEXT_IS_FULL.search(error.reason)):
                    raise
                while outcome.messages[-1]["role"] != "assistant":
                    outcome.messages.pop()
                in_background(dialogue.end("max_seq_len")).result()
                break
            response = _response(completion, first_number=outcome.calls + 1)
            answer = dialogue.answer(response, completion.truncated, fits=lambda answers, can_be_cut: True)
            goes_on = in_background(answer).result()
    return Episode(truncated=completion.truncated, turns=[], outcome=outcome, environment=dialogue.environment)
