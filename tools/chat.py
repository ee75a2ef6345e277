"""Talks to a model in the terminal. Each line is a message; Ctrl-C stops an answer, and Ctrl-D leaves."""

import argparse
import io
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from typing import TYPE_CHECKING

from stillhouse.tools.command import SAMPLING_KEYS, add_sampling_options, given_settings, plain_errors

if TYPE_CHECKING:
    from stillhouse.core.commands.chat import Chat

MAX_NEW_TOKENS = 1024
REORDERING_CLASSES = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")  # of Unicode's bidi algorithm


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stillhouse chat", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a hub id, or the folder of a model, an adapter or a run")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="such as model.max_seq_len=4096")
    add_sampling_options(parser, MAX_NEW_TOKENS)
    return parser


def harmless(text: str) -> str:
    """With all that could drive a terminal spelled out. Joiners and wide spaces stay, since many scripts need them."""

    def is_control(char: str) -> bool:
        return unicodedata.category(char) == "Cc" or unicodedata.bidirectional(char) in REORDERING_CLASSES

    return "".join(ascii(char)[1:-1] if is_control(char) and char not in "\n\t" else char for char in text)


class _Terminal:
    """Standard output gets the answers alone. All else goes to standard error."""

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
        print(harmless(piece), end="", flush=True)

    def end_line(self) -> None:
        if self._is_within_line:
            print(flush=True)
        self._is_within_line = False

    def note(self, remark: str) -> None:
        self.end_line()
        print(f"[{harmless(remark)}]", file=sys.stderr, flush=True)


def _talk(chat: "Chat", terminal: _Terminal) -> None:
    from stillhouse.core.commands.chat import MessageError
    from stillhouse.core.utils.errors import UserError

    if chat.text_format.template is None:
        terminal.note("No chat template is in use, so the model continues each message as plain text, on its own")
    if terminal.is_interactive:
        terminal.note(f"The context holds {chat.context:,} tokens. Ctrl-C stops an answer, and Ctrl-D leaves")
    for number, message in enumerate(terminal.messages(), start=1):
        # Where no person can try again, going on would put the answers out of step with the messages.
        try:
            chat.answer(message, terminal.show, terminal.note)
        except MessageError as error:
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


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_intermixed_args(argv)
    with plain_errors(), ExitStack() as stack:
        from stillhouse.core.commands.chat import model_settings, open_chat
        from stillhouse.core.config.loading import make_config
        from stillhouse.core.utils.logging import only_warnings

        terminal = _Terminal()
        settings = model_settings(arguments.model) | given_settings(arguments, SAMPLING_KEYS)
        config = make_config(settings, arguments.overrides)
        if config.model.path != arguments.model:
            terminal.note(f"Talking to {config.model.path}")
        if config.data.system and arguments.system is None:
            terminal.note(f"The system prompt is {config.data.system!r}. --system changes it")
        with only_warnings(), redirect_stdout(sys.stderr):
            chat = stack.enter_context(open_chat(config))
        _talk(chat, terminal)


if __name__ == "__main__":
    main()
