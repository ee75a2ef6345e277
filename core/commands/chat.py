"""`stillhouse chat`: a conversation with a model, in the terminal."""

import io
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, replace

from stillhouse.core.build.checks import check_length
from stillhouse.core.build.sizing import SamplerCapacity
from stillhouse.core.commands.generate import check_sampling, open_sampler, read_text_model
from stillhouse.core.config.schema import Config
from stillhouse.core.data.chat.escaping import with_escaped_answers
from stillhouse.core.data.rows.types import Conversation, Message, RowError, with_system
from stillhouse.core.data.tokens.encoding import encode_history
from stillhouse.core.data.tokens.prompts import Prompt
from stillhouse.core.data.tokens.text_format import TextStream
from stillhouse.core.episodes.episode import Episode
from stillhouse.core.inference.rollout_engine import Completion, RolloutEngine
from stillhouse.core.monitoring.episode_log import describe_message
from stillhouse.core.rewards.completions import CompletionGenerator
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import only_warnings
from stillhouse.parallel.mesh import launched_world_size

DEFAULT_CONTEXT = 8192  # tokens; fewer if the model was made for fewer
REORDERING_CLASSES = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")  # of Unicode's bidi algorithm

Show = Callable[[str], None]


@dataclass
class Chat:
    """Holds a conversation. It is rendered anew for each answer, since a template may rewrite earlier turns."""

    engine: RolloutEngine
    generator: CompletionGenerator  # its `max_length` is the context
    seed: int
    system: str | None
    turns: list[Message] = field(default_factory=list)  # the user's, the model's, and any tools'
    answers_given: int = 0
    _questions: list[int] = field(default_factory=list)  # where in `turns` the user's own messages are

    def answer(self, text: str, show: Show, note: Show) -> None:
        """Answers a message. `show` gets the answer piece by piece, and `note` gets any remark on it.

        If this is interrupted, what has been shown stays in the conversation as the answer. A message that cannot be
        answered raises `RowError`, and leaves the conversation as it was.
        """
        generator = self.generator
        question = {"role": "user", "content": text}
        ids = self._fitting_ids(question, note)
        chat = self._chat([*self.turns, question])
        prompt = Prompt(ids, given=text, reference=None, columns={"prompt": text}, chat=chat)
        seed = (self.seed, self.answers_given)
        self.answers_given += 1
        stream = TextStream(generator.text_format.decode)
        pieces: list[str] = []

        def emit(piece: str) -> None:
            if piece:
                pieces.append(piece)
                show(piece)

        def on_tokens(ids: Sequence[int]) -> None:
            for token in ids:
                if token not in generator.sampling.stop_ids:
                    emit(stream.add(token))

        def on_answers(answers: list[Message]) -> None:
            emit(stream.finish())
            for line in (line for answer in answers for line in describe_message(answer)):
                note(line)

        generator = generator.reporting_to(on_tokens)
        if generator.episodes is not None:
            generator = replace(generator, episodes=replace(generator.episodes, on_answers=on_answers))
        completion = Completion()
        try:
            ((completion,),) = generator.complete(self.engine, [prompt], [seed], samples=1).completions
            emit(stream.finish())
        finally:
            self._remember(question, completion, shown="".join(pieces))
        if isinstance(completion, Episode):
            if completion.outcome.end != "answer":
                note(f"The episode ended on {completion.outcome.end}")
        elif completion.truncated and len(completion.ids) == generator.max_new_tokens:
            note(f"The answer was cut at {generator.max_new_tokens:,} tokens. A larger --max-new-tokens allows more")
        elif completion.truncated:
            note(f"The answer was cut, since the context of {generator.max_length:,} tokens is full")

    def _remember(self, question: Message, completion: Completion, shown: str) -> None:
        template = self.generator.text_format.template
        if template is None:
            return
        self._questions.append(len(self.turns))
        if isinstance(completion, Episode):
            outcome = completion.outcome  # its environment may have added to the question
            self.turns += with_escaped_answers(outcome.messages[outcome.first_turn - 1 :], 1, template)
        else:
            self.turns += [question, {"role": "assistant", "content": shown}]

    def _chat(self, turns: list[Message]) -> Conversation:
        episodes = self.generator.episodes
        tools = episodes.toolbox.schemas if episodes else []
        return with_system(Conversation(turns, tools or None), self.system)

    def _encode(self, turns: list[Message]) -> list[int]:
        chat = self._chat(turns)
        return encode_history(chat.messages, chat.tools, self.generator.text_format)

    def _fitting_ids(self, question: Message, note: Show) -> list[int]:
        """Forgets the oldest exchanges until an answer has room. The system prompt stays."""
        context = self.generator.max_length
        longest = context - min(self.generator.max_new_tokens, context // 2)
        starts = [*self._questions, len(self.turns)]
        for start in starts:
            prompt = self._encode([*self.turns[start:], question])
            if len(prompt) <= longest:
                break
        if len(prompt) >= context:
            raise RowError(
                f"with {len(prompt):,} tokens, it fills the context of {context:,}. "
                "Shorten it, or start again with a larger model.max_seq_len"
            )
        forgotten = starts.index(start)
        if forgotten:
            what = "exchange" if forgotten == 1 else f"{forgotten} exchanges"
            note(f"The context of {context:,} tokens is full, so the model no longer sees the oldest {what}")
        self.turns = self.turns[start:]
        self._questions = [place - start for place in self._questions[forgotten:]]
        return prompt


@contextmanager
def open_chat(config: Config) -> Iterator[Chat]:
    if launched_world_size() > 1:
        raise UserError("stillhouse chat runs in one process. Start it without torchrun, or use stillhouse generate")
    if config.rollout.samples_per_prompt > 1:
        raise UserError("A chat has one answer to a message. Remove rollout.samples_per_prompt")
    check_sampling(config)
    inputs = read_text_model(config)
    context = config.model.max_seq_len
    if context == DEFAULT_CONTEXT:
        spec = inputs.student.spec
        context = min(context, spec.short_length or spec.max_positions)
    check_length(inputs.student, context)
    capacity = SamplerCapacity(1, context, config.rollout.max_new_tokens, is_frequent=True)
    with open_sampler(inputs, capacity) as sampler:
        yield Chat(sampler, replace(inputs.generator, max_length=context), config.run.seed, config.data.system)


def _escape_controls(text: str) -> str:
    """Spells out all that could drive a terminal. Joiners and wide spaces stay, since many scripts need them."""

    def is_control(char: str) -> bool:
        return unicodedata.category(char) == "Cc" or unicodedata.bidirectional(char) in REORDERING_CLASSES

    return "".join(ascii(char)[1:-1] if is_control(char) and char not in "\n\t" else char for char in text)


class _Terminal:
    """Reads the user's messages and shows the answers, which alone go to standard output."""

    def __init__(self) -> None:
        self.is_interactive = sys.stdin.isatty()
        self._is_within_line = False
        for stream, errors in ((sys.stdin, "replace"), (sys.stdout, "backslashreplace")):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors=errors)

    def messages(self) -> Iterator[str]:
        with suppress(EOFError):
            while True:
                line = self._ask() if self.is_interactive else input()
                if line.strip():
                    yield line.removesuffix("\r")

    def _ask(self) -> str:
        try:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
                return input()
            with suppress(ImportError):
                import readline  # noqa: F401 (with it, `input` edits lines and keeps their history)
            return input("> ")
        except (EOFError, KeyboardInterrupt):
            print(file=sys.stderr)
            raise

    def show(self, piece: str) -> None:
        self._is_within_line = True
        print(_escape_controls(piece), end="", flush=True)

    def end_line(self) -> None:
        if self._is_within_line:
            print(flush=True)
        self._is_within_line = False

    def note(self, remark: str) -> None:
        self.end_line()
        print(f"[{_escape_controls(remark)}]", file=sys.stderr, flush=True)


def _talk(chat: Chat, terminal: _Terminal) -> None:
    if chat.generator.text_format.template is None:
        terminal.note("No chat template is in use, so the model continues each message as plain text, on its own")
    if terminal.is_interactive:
        context = chat.generator.max_length
        terminal.note(f"The context holds {context:,} tokens. Ctrl-C stops an answer, and Ctrl-D leaves")
    for number, message in enumerate(terminal.messages(), start=1):
        # Where no person can try again, continuing would put the answers out of step with the messages.
        try:
            chat.answer(message, terminal.show, terminal.note)
        except RowError as error:
            if not terminal.is_interactive:
                raise UserError(f"Message {number} cannot be answered: {error}") from None
            terminal.note(f"This message cannot be answered: {error}")
        except KeyboardInterrupt:
            if not terminal.is_interactive:
                raise
            terminal.note("Stopped")
        finally:
            terminal.end_line()
        print(flush=True)


def run_chat(config: Config, name: str, has_own_system: bool) -> None:
    """Talks in the terminal until its input ends. It first says what it took from the run, if `name` is a run's."""
    terminal = _Terminal()
    if config.model.path != name:
        terminal.note(f"Talking to {config.model.path}")
    if config.data.system and not has_own_system:
        terminal.note(f"The system prompt is {config.data.system!r}. --system changes it")
    with ExitStack() as stack:
        with only_warnings(), redirect_stdout(sys.stderr):
            chat = stack.enter_context(open_chat(config))
        _talk(chat, terminal)
