"""Plays a batch of episodes on a `RolloutEngine`, and gives every rank their results."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from stillhouse.core.data.chat.responses import ResponseReader
from stillhouse.core.data.rows.types import Message, RowError
from stillhouse.core.data.tokens.prompts import Prompt
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.episodes.dialogue import Dialogue
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.episodes.transcript import Transcript, TurnLimits
from stillhouse.core.inference.rollout_engine import Completion, Generations, Request, RolloutEngine, Sampling
from stillhouse.core.utils.background import in_background
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.parallel.collectives import gather_objects


@dataclass(frozen=True)
class EpisodeRunner:
    """Plays episodes with one toolbox."""

    toolbox: Toolbox
    on_answers: Callable[[list[Message]], None] = lambda answers: None  # gets what answers each turn, as it comes
    _readers: dict[str, ResponseReader] = field(default_factory=dict)  # by the chat template, with its variables

    def reader(self, text_format: TextFormat) -> ResponseReader:
        """Returns the reader of turns under a format's template, and refuses one that cannot carry the episodes."""
        template = text_format.template
        key = "rollout.tools" if self.toolbox.functions else "rollout.environment"
        if template is None or not template.tokenizer.is_fast:
            raise UserError(f"{key} needs a chat template and a tokenizer.json. Set data.chat_template to a file")
        identity = f"{text_format.template_text} {template.variables}"
        if identity not in self._readers:
            make = ResponseReader.for_tools if self.toolbox.schemas else ResponseReader.without_tools
            try:
                self._readers[identity] = make(template)
            except RowError as error:
                raise UserError(f"{key}: {error}, or set data.chat_template to another") from None
        return self._readers[identity]

    def _with_stop_ids(self, sampling: Sampling, formats: Sequence[TextFormat]) -> Sampling:
        """Adds the token after a call, which some templates have beside the one after an answer."""
        ends = [(each.tokenizer, self.reader(each).call_end_token) for each in formats]
        stop_ids = {tokenizer.convert_tokens_to_ids(token) for tokenizer, token in ends if token}
        return replace(sampling, stop_ids=sampling.stop_ids | stop_ids)

    def _transcript(
        self, prompt: Prompt, text_format: TextFormat, seed: tuple[int, ...], limits: TurnLimits
    ) -> Transcript:
        assert prompt.chat is not None
        reader = self.reader(text_format)
        error_role = "tool" if reader.template.takes_result_without_call else "user"
        dialogue = Dialogue(self.toolbox, prompt.chat, prompt.columns, error_role)
        return Transcript(dialogue, prompt, text_format, reader, seed, limits)

    def play(
        self,
        engine: RolloutEngine,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[tuple[int, ...]]],
        text_format: TextFormat,
        sampling: Sampling,
        limits: TurnLimits,
    ) -> Generations:
        """Returns an episode for each of each prompt's seeds. `text_format` serves the prompts that have none.

        One rank runs all of a prompt's environments, so that a reward function can compare them.
        """
        ranks = engine.mesh.host
        formats = [prompt.text_format or text_format for prompt in prompts]
        sampling = self._with_stop_ids(sampling, list({id(each): each for each in formats}.values()))
        local = engine.local_prompts(len(prompts))  # none on a rank that only decodes
        groups = {
            index: [self._transcript(prompts[index], formats[index], seed, limits) for seed in seeds[index]]
            for index in local
        }
        transcripts = [transcript for group in groups.values() for transcript in group]
        errors: list[UserError] = []  # they wait until the sampler has ended, so that no rank is left inside it

        def next_turn(index: int, completion: Completion) -> Future[Request | None]:
            return in_background(self._next_request(transcripts[index], completion, errors))

        try:
            first_turns = on_every_rank(ranks, partial(_first_requests, transcripts))
            decode_steps = engine.play(first_turns, next_turn, limits.max_length, sampling)
        finally:
            for transcript in transcripts:
                transcript.dialogue.close()
        on_every_rank(ranks, partial(_raise_first, errors))

        # Every rank gets every episode, but an environment's instance stays on the rank that made it.
        own = {index: [transcript.episode for transcript in group] for index, group in groups.items()}
        sent = {index: [replace(episode, environment=None) for episode in group] for index, group in own.items()}
        by_prompt = {index: group for of_rank in gather_objects(sent, ranks) for index, group in of_rank.items()} | own
        return Generations([list(by_prompt[index]) for index in range(len(prompts))], decode_steps, local)

    async def _next_request(
        self, transcript: Transcript, completion: Completion, errors: list[UserError]
    ) -> Request | None:
        if errors:
            return None
        messages = transcript.dialogue.chat.messages
        first_answer = len(messages) + 1
        try:
            request = await transcript.next_request(completion)
        except UserError as error:
            errors.append(error)
            return None
        self.on_answers(messages[first_answer:])
        return request


def _first_requests(transcripts: Sequence[Transcript]) -> list[Request]:
    futures = [in_background(transcript.first_request()) for transcript in transcripts]
    try:
        return [future.result() for future in futures]
    except RowError as error:
        raise UserError(f"An episode cannot start: {error}") from None
    finally:
        for future in futures:
            future.cancel()


def _raise_first(errors: list[UserError]) -> None:
    if errors:
        raise errors[0]
