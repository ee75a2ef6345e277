"""One episode as tokens. Sampled ids are never tokenized again: only what answers a turn is, and it is appended."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix

from stillhouse.core.data.chat.continuation import Continuation
from stillhouse.core.data.chat.escaping import escaped, with_escaped_answers
from stillhouse.core.data.chat.responses import ResponseReader
from stillhouse.core.data.rows.types import Message, RowError, Tokens
from stillhouse.core.data.tokens.encoding import encode_history
from stillhouse.core.data.tokens.images import place_images
from stillhouse.core.data.tokens.prompts import Prompt
from stillhouse.core.data.tokens.text_format import TextFormat, plain_ids
from stillhouse.core.episodes.dialogue import Dialogue
from stillhouse.core.episodes.episode import Episode, Turn
from stillhouse.core.inference.rollout_engine import Completion, Request
from stillhouse.core.model.batch import Image
from stillhouse.core.utils.errors import UserError

PROMPT_END_TOKENS = 64  # enough to hold a turn's header and an empty thought, a byte at a time


@dataclass(frozen=True)
class TurnLimits:
    max_new_tokens: int  # of a turn
    max_length: int  # of a sample


class Transcript:
    """Turns each of an episode's sampled turns into the request for the next.

    Args:
        dialogue: The episode's messages.
        prompt: Its row's prompt.
        text_format: The tokenizer and the chat template of that row.
        reader: Reads turns under that template.
        seed: The first turn's. Each later turn adds its number.
        limits: How long a turn and a sample may be.
    """

    def __init__(
        self,
        dialogue: Dialogue,
        prompt: Prompt,
        text_format: TextFormat,
        reader: ResponseReader,
        seed: tuple[int, ...],
        limits: TurnLimits,
    ) -> None:
        self.dialogue = dialogue
        self.episode = Episode(turns=[], outcome=dialogue.outcome)
        self._prompt = prompt
        self._text_format = text_format
        self._reader = reader
        self._seed = seed
        self._limits = limits
        self._ids = prompt.ids  # the tokens so far
        self._is_unprintable = False  # whether the template has refused what the model wrote

    async def first_request(self) -> Request:
        dialogue = self.dialogue
        await dialogue.start()
        self.episode.environment = dialogue.environment
        self._continuation = Continuation(dialogue.chat, self._reader)
        self._request = self._rendered_anew(dialogue.chat.messages)
        if self._request.max_new_tokens < 1:
            raise UserError(
                f"With its tools and what `reset` added, a prompt has {len(self._request.prompt):,} tokens, "
                f"which leaves no room for an answer in {self._limits.max_length:,}. Raise model.max_seq_len"
            )
        return self._request

    async def next_request(self, completion: Completion) -> Request | None:
        """Takes the turn that the last request gave. Returns None once the episode has ended."""
        request = self._request
        episode = self.episode
        episode.turns.append(Turn(request.kept, list(request.prompt[request.kept :]), len(completion.ids)))
        episode.ids += completion.ids
        episode.logprobs += completion.logprobs
        episode.truncated = completion.truncated
        self._ids = [*request.prompt, *completion.ids]

        stop_token = None if completion.truncated else self._decode(completion.ids[-1:])
        text = self._decode(completion.ids if completion.truncated else completion.ids[:-1])
        prompt_end = self._decode(request.prompt[-PROMPT_END_TOKENS:])
        response = self._reader.read(text, stop_token, prompt_end, self.dialogue.chat.tools)
        if await self.dialogue.answer(response, completion.truncated, partial(self._fits, text, stop_token)):
            return self._request
        if episode.outcome.end == "max_new_tokens" and len(completion.ids) < self._limits.max_new_tokens:
            episode.outcome.end = "max_seq_len"
        if self._is_unprintable:
            episode.outcome.end = "template_error"
        return None

    def _decode(self, ids: Sequence[int]) -> str:
        return self._text_format.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _fits(self, written: str, stop_token: str | None, answers: list[Message], can_be_cut: bool) -> bool:
        """Makes the request that follows these answers to the last turn, if it leaves the next turn enough room."""
        limits = self._limits
        try:
            request = self._request_after(written, stop_token, answers)
        except RowError as error:
            raise UserError(f"An episode cannot go on after its turn {len(self.episode.turns)}: {error}") from None
        # Results give way until the next turn has all the tokens that it may use, or half of those that are left.
        wanted = min(limits.max_new_tokens, (limits.max_length - len(self._ids)) // 2) if can_be_cut else 1
        if request is None or request.max_new_tokens < max(1, wanted):
            return False
        self._request = request
        return True

    def _request_after(self, written: str, stop_token: str | None, answers: list[Message]) -> Request | None:
        messages = self.dialogue.chat.messages
        template = self._reader.template
        turn = messages[-1]
        if "tool_calls" in turn:  # the template may print a call's name again, above its result
            turn = turn | {"tool_calls": escaped(turn["tool_calls"], template)}
        text = self._continuation.after(turn, written, stop_token, escaped(answers, template))
        if text is None:
            try:
                return self._rendered_anew(messages + answers)
            except RowError:  # it has just printed the answers, so the fault is the model's, and must not end the run
                self._is_unprintable = True
                return None
        # A SentencePiece tokenizer would put a space before a text that no token precedes.
        tokenizer = self._text_format.tokenizer
        before = template.end_token or ""
        ids = plain_ids(before + text, tokenizer)[len(plain_ids(before, tokenizer)) :]
        return self._request_for(self._ids + ids, self._request.images, kept=len(self._ids))

    def _rendered_anew(self, messages: list[Message]) -> Request:
        """Returns the request after the whole chat, as the template writes it now."""
        text_format = self._text_format
        chat = self.dialogue.chat
        messages = with_escaped_answers(messages, self.episode.outcome.first_turn, self._reader.template)
        ids = encode_history(messages, chat.tools, text_format, variables=chat.template_variables)
        images: Sequence[Image] = ()
        if self._prompt.images:
            assert text_format.images is not None
            placed, images = place_images(Tokens(ids, ids), self._prompt.images, text_format.images.vision.image_token)
            ids = placed.ids
        return self._request_for(ids, images, kept=len(commonprefix([self._ids, ids])))  # noqa: RUF071 (no paths)

    def _request_for(self, ids: list[int], images: Sequence[Image], kept: int) -> Request:
        limits = self._limits
        turn = len(self.episode.turns)
        seed = (*self._seed, turn) if turn else self._seed
        return Request(ids, min(limits.max_new_tokens, limits.max_length - len(ids)), [seed], images, kept)
