"""The terminal chat: reads messages, streams answers, and keeps the history."""

import contextlib
import importlib
import signal
import sys
from collections.abc import Callable, Iterator

import click

from unweight.cli.answer_printer import AnswerPrinter
from unweight.cli.console import plain
from unweight.integrations.transformers.text.generation import TextModel
from unweight.integrations.transformers.text.prompts import BadPrompt, ContextFull, system_messages
from unweight.integrations.transformers.text.sampling import Sampling
from unweight.system import END_OF_INPUT_KEYS

_START_AGAIN = "Type /clear to start a new conversation."
_HELP = (
    "/clear  starts a new conversation",
    f"/exit   leaves, as {END_OF_INPUT_KEYS} does",
    "/help   shows this list",
    "Ctrl-C  stops an answer",
)


class Chat:
    """One conversation, between stdin and a model."""

    def __init__(
        self, model: TextModel, system: str | None, max_new_tokens: int | None, sampling: Sampling
    ) -> None:
        self._model, self._max_new_tokens, self._sampling = model, max_new_tokens, sampling
        self._opening = system_messages(system)
        self._history = self._opening
        self._is_terminal = sys.stdin.isatty()
        self.unsent = 0  # The messages from a pipe that never reached the model.
        # Raises now if no message could follow the system's.
        model.encode_prompt("Hello", system)

    def run(self) -> None:
        """Answer each line of stdin, until it ends or says /exit."""
        if self._is_terminal:
            _enable_line_editing()
            _note("Type /help for the commands, and /exit to leave.")
        # Other commands take SIGTERM as Ctrl-C, which here would not end anything.
        with _handling(signal.SIGTERM, signal.SIG_DFL):
            while (line := self._read()) is not None:
                match line.strip():
                    case "/exit":
                        return
                    case "/help":
                        for row in _HELP:
                            _note(row)
                    case "/clear":
                        self._history = self._opening
                        _note("This is a new conversation.")
                    case text if text:
                        self._answer(line)

    def _read(self) -> str | None:
        """The next message, or None at the end of the input."""
        try:
            if not self._is_terminal:
                line = sys.stdin.buffer.readline().decode("utf-8-sig", "surrogateescape")
                return line.rstrip("\r\n") if line else None
            if sys.stdout.isatty():  # Or `input` would write its prompt among the answers.
                return input("\n> ")
            click.echo("\n> ", nl=False, err=True)
            return input()
        except EOFError:
            click.echo(err=True)
            return None
        except UnicodeDecodeError:
            _note("Not sent: the message is not in the terminal's encoding.")
        except KeyboardInterrupt:  # It discards the line, as in a shell.
            if not self._is_terminal:
                raise
        return ""

    def _refuse(self, note: str) -> None:
        self.unsent += not self._is_terminal
        _note(note)

    def _answer(self, line: str) -> None:
        messages = [*self._history, {"role": "user", "content": line}]
        interrupts: list[object] = []
        # Ctrl-C takes effect between two steps, where the cache is whole and can be kept.
        with _handling(signal.SIGINT, lambda number, _: interrupts.append(number)):
            try:
                prompt = self._model.encode_chat(messages)
            except ContextFull as error:
                cure = _START_AGAIN if self._history != self._opening else "Send a shorter message."
                return self._refuse(f"Not sent, as the context is full: {error}. {cure}")
            except BadPrompt as error:
                return self._refuse(f"Not sent: {error}.")
            done = self._model.generate(
                prompt,
                self._max_new_tokens,
                AnswerPrinter(),
                self._sampling,
                is_cancelled=lambda: bool(interrupts),
            )
            click.echo()
            if done.new_tokens:
                answer = {"role": "assistant", "content": done.text}
                if done.reasoning:  # The template decides whether it stays.
                    answer["reasoning_content"] = done.reasoning
                self._history = [*messages, answer]
            if interrupts and not self._is_terminal:
                raise KeyboardInterrupt
            if interrupts:
                _note("Stopped." if done.new_tokens else "Stopped, and the message is forgotten.")
            elif self._model.fills_context(done):
                _note(f"The context of {self._model.context_tokens} tokens is full. {_START_AGAIN}")
            elif not done.is_complete:
                _note(f"Stopped after {done.new_tokens} tokens.")


def _note(text: str) -> None:
    click.secho(plain(text), err=True, dim=True)


def _enable_line_editing() -> None:
    """Give `input` editing keys and a history. Windows has no readline, and its own editing."""
    with contextlib.suppress(ImportError):
        readline = importlib.import_module("readline")

        if "libedit" not in (readline.__doc__ or ""):  # Pasted lines then make one message.
            readline.parse_and_bind("set enable-bracketed-paste on")


@contextlib.contextmanager
def _handling(number: int, handler: Callable[..., object] | signal.Handlers) -> Iterator[None]:
    """Handle a signal with `handler`, until the block ends."""
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
