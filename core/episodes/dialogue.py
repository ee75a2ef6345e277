"""One episode as messages: it runs the model's calls, and asks the environment. It knows nothing of tokens.

Its coroutines run on the background event loop. Plain functions run on a thread that the episode has to itself, so an
environment is only ever used from the thread that made it.
"""

import asyncio
import copy
import inspect
import json
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from stillhouse.core.data.chat.responses import Response
from stillhouse.core.data.rows.messages import as_messages
from stillhouse.core.data.rows.types import Conversation, Message, RowError, count_image_parts, text_of
from stillhouse.core.episodes.episode import Outcome
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.utils.background import WorkerThread, result_or_error
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.core.utils.redaction import redacted, without_keys
from stillhouse.core.utils.user_code import Function, accepted_arguments, describe_exception

SHORTEST_CUT = 64  # characters. If a result must be cut below this to fit, the episode ends

# Says whether the next turn has room after some messages. Its second argument is whether they could be cut further.
Fits = Callable[[list[Message], bool], bool]


def _as_text(result: Any) -> str:
    """Returns what a tool or `reset` gave, as TRL shows it to the model. It may be a list of content blocks."""
    blocks = result if isinstance(result, list) else []
    is_text_blocks = bool(blocks) and all(isinstance(block, dict) and block.get("type") == "text" for block in blocks)
    text = "".join(str(block.get("text")) for block in blocks) if is_text_blocks else str(result)
    return without_keys(text).encode(errors="replace").decode()  # half a surrogate pair cannot be tokenized


def _cut(result: Message, limit: int) -> Message:
    text = result["content"]
    note = f"\n[cut: {len(text) - limit:,} more characters]"
    return result | {"content": text[:limit] + note} if len(text) > limit else result


class Dialogue:
    """Answers the model's turns in one episode.

    Args:
        toolbox: The tools, the environment and the limits.
        opening: The messages before the model's first turn.
        row: The data's row, for the environment's `reset`.
        error_role: Who tells the model of a call that could not be read.
    """

    def __init__(self, toolbox: Toolbox, opening: Conversation, row: dict[str, Any], error_role: str = "tool") -> None:
        self._toolbox = toolbox
        self._row = row
        self._error_role = error_role
        self._thread: WorkerThread | None = None
        self._one_at_a_time = asyncio.Lock()  # a turn's plain calls run in their order
        self.environment: Any = None
        self.chat = replace(opening, messages=list(opening.messages), tools=toolbox.schemas or None)
        self.outcome = Outcome(self.chat.messages, first_turn=len(opening.messages))

    async def start(self) -> None:
        """Makes and resets the environment. As in TRL, any text that this returns ends the last message."""
        if self._toolbox.environment is None:
            return
        self.environment = await self._hook("__init__", self._toolbox.environment.make)
        reset = self.environment.reset
        row = {name: copy.deepcopy(self._row[name]) for name in accepted_arguments(reset, self._row)}
        observation = await self._hook("reset", partial(reset, **row))
        if observation is not None:
            last = self.chat.messages[-1]
            text = _as_text(observation)
            added = text if isinstance(last["content"], str) else [{"type": "text", "text": text}]
            self.chat.messages[-1] = last | {"content": last["content"] + added}

    async def answer(self, response: Response, is_cut: bool, fits: Fits) -> bool:
        """Adds the model's turn and the messages that answer it, if they fit. Returns whether the episode goes on."""
        self.chat.messages.append(response.message)
        self.outcome.turns += 1
        has_calls = "tool_calls" in response.message or response.fault is not None
        replies = [] if has_calls else await self._replies()  # also after the last turn, since a game judges that too
        if not (has_calls or replies):
            return await self.end("max_new_tokens" if is_cut else "answer")
        if self.outcome.turns == self._toolbox.settings.max_turns:  # nothing would read the results of its calls
            return await self.end("max_turns")

        attempts = self._shorter_and_shorter(await self._results(response)) if has_calls else [replies]
        for answers in attempts:
            if fits(answers, answers is not attempts[-1]):
                self.chat.messages.extend(answers)
                return True
        return await self.end("max_seq_len")

    def _shorter_and_shorter(self, results: list[Message]) -> list[list[Message]]:
        """Returns the results within their limit, and then cut to half that length, to a quarter, and so on."""
        limits = [min(self._toolbox.settings.max_result_chars, max(len(result["content"]) for result in results))]
        while limits[-1] // 2 >= SHORTEST_CUT:
            limits.append(limits[-1] // 2)
        return [[_cut(result, limit) for result in results] for limit in limits]

    async def _results(self, response: Response) -> list[Message]:
        if response.fault is not None:
            self.outcome.calls += 1
            return [{"role": self._error_role, "content": self._failure(f"The call is malformed: {response.fault}")}]
        calls = response.message["tool_calls"]
        self.outcome.calls += len(calls)
        texts = await asyncio.gather(*(self._result(**call["function"]) for call in calls))
        results = []
        for call, text in zip(calls, texts, strict=True):
            call_id = {"tool_call_id": call["id"]} if "id" in call else {}
            results.append({"role": "tool", "name": call["function"]["name"], **call_id, "content": text})
        return results

    async def _result(self, name: str, arguments: dict[str, Any]) -> str:
        toolbox = self._toolbox
        if name not in toolbox.names:
            return self._failure(f"There is no tool {name}. The tools are: {', '.join(toolbox.names)}")
        tool = toolbox.functions.get(name) or getattr(self.environment, name)
        try:
            inspect.signature(tool).bind(**arguments)
        except TypeError as error:
            return self._failure(f"The arguments do not fit {name}: {error}")

        seconds = toolbox.settings.tool_timeout_seconds
        is_async = inspect.iscoroutinefunction(tool)
        async with nullcontext() if is_async else self._one_at_a_time, toolbox.call_slots:
            try:
                async with asyncio.timeout(seconds):
                    result = await result_or_error(self._text_of(partial(tool, **copy.deepcopy(arguments))))
            except TimeoutError:
                result = TimeoutError(f"{name} did not finish within {seconds:g} seconds")
                if not is_async:  # a thread cannot be stopped, so it is left to the call
                    self.close()
        if isinstance(result, str):
            return result
        if (name, type(result)) not in toolbox.reported_errors:
            toolbox.reported_errors.add((name, type(result)))
            log.warning("The tool %s raised %s. Such errors go back to the model", name, describe_exception(result))
        return self._failure(redacted(f"{type(result).__name__}: {result}"))

    async def _text_of(self, call: Function) -> str:
        return _as_text(await self._run(call))

    def _failure(self, reason: str) -> str:
        self.outcome.failed_calls += 1
        return _as_text(json.dumps({"error": reason}, ensure_ascii=False))

    async def _replies(self) -> list[Message]:
        if not self._toolbox.has_hook("reply"):
            return []
        # The copies are shallow, since deep ones of a long chat at every turn would be slow.
        given = await self._hook("reply", partial(self.environment.reply, list(map(dict, self.chat.messages))))
        if given is None or given == []:
            return []
        if isinstance(given, str):
            given = {"role": "user", "content": given}
        try:
            replies = as_messages(list(given) if isinstance(given, list | tuple) else [given], "its result")
            if count_image_parts(Conversation(replies)) or any(reply["role"] == "assistant" for reply in replies):
                raise RowError("a reply cannot have images, or be the assistant's")
        except RowError as error:
            raise self._fault("reply", f"must return the next messages or None: {error}") from None
        return [reply | {"content": _as_text(text_of(reply))} for reply in replies]

    async def end(self, reason: str) -> bool:
        """Ends the episode, and asks the environment for its reward. Returns False, as `answer` then does."""
        self.outcome.end = reason
        if self._toolbox.has_hook("get_reward"):
            reward = await self._hook("get_reward", self.environment.get_reward)
            try:
                self.outcome.reward = math.nan if reward is None else float(reward)
            except (TypeError, ValueError):
                raise self._fault("get_reward", f"must return a number or None, not {reward!r:.100}") from None
        self.close()
        return False

    async def _hook(self, name: str, call: Function) -> Any:
        """Calls the environment's own method. An error in that is the user's, and not the model's."""
        async with self._toolbox.call_slots:
            result = await result_or_error(self._run(call))
        if isinstance(result, BaseException):
            raise self._fault(name, f"raised {describe_exception(result)}") from result
        return result

    def _fault(self, method: str, what: str) -> UserError:
        assert self._toolbox.environment is not None
        return UserError(f"rollout.environment: {self._toolbox.environment.name}.{method} {what}")

    async def _run(self, call: Function) -> Any:
        if inspect.iscoroutinefunction(call):
            return await call()
        self._thread = self._thread or WorkerThread()
        result = await self._thread.run(call)
        return await result if inspect.isawaitable(result) else result

    def close(self) -> None:
        """Ends the episode's thread. A later call gets a new one."""
        if self._thread is not None:
            self._thread.close()
        self._thread = None
