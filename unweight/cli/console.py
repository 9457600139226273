"""What all commands share: progress, warnings, one-line errors and `--json`."""

import functools
import itertools
import json
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import click

from unweight.errors import UnweightError, system_error

if TYPE_CHECKING:
    from unweight.files.progress import Advance, Progress

Report = dict[str, Any]


def plain(text: object) -> str:
    """Names come from files, so whatever could break a line or drive a terminal is escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def wants_json() -> bool:
    return bool(click.get_current_context().params["as_json"])


def reporting(show: Callable[[Report], None]) -> Callable[[Callable[..., Report]], Any]:
    """Make a function that returns a report into a command that prints it, with `show` or JSON."""

    def decorate(command: Callable[..., Report]) -> Any:
        @click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
        @functools.wraps(command)
        def run(as_json: bool, **options: Any) -> None:
            with one_line_errors(as_json):
                report = command(**options)
            if as_json:
                click.echo(json.dumps({"ok": True, **report}))
            else:
                show(report)

        return run

    return decorate


@contextmanager
def one_line_errors(as_json: bool = False) -> Iterator[None]:
    try:
        with _warnings_on_stderr(), _terminate_cleanly():
            yield
    except (UnweightError, OSError, MemoryError) as error:
        _fail(_as_ours(error), as_json)


def _fail(error: UnweightError, as_json: bool) -> NoReturn:
    if as_json:
        _print_failure(str(error), error.code, getattr(error, "report", {}))
    click.echo(f"Error: {plain(error)}", err=True)
    sys.exit(1)


def _print_failure(message: str, code: str, details: Report) -> None:
    click.echo(json.dumps({"ok": False, "error": message, "code": code, **details}))


class Commands(click.Group):
    """A group whose errors in parsing are escaped, and follow `--json`, as all others do."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["as_json"] = "--json" in itertools.takewhile("--".__ne__, args)
        with _parsing_errors(ctx.meta["as_json"]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _parsing_errors(ctx.meta["as_json"]):
            return super().invoke(ctx)


@contextmanager
def _parsing_errors(as_json: bool) -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        if as_json:
            _print_failure(error.format_message(), "usage", {})
        raise click.UsageError(plain(error.format_message()), error.ctx) from None
    except UnweightError as error:
        _fail(error, as_json)


@contextmanager
def blaming(folder: object, failure: str) -> Iterator[None]:
    """Turn whatever a model's files make a library raise into one line that names the model."""
    try:
        yield
    except (UnweightError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().partition("\n\n")[0].split())
        raise UnweightError(f"{folder}: {failure}: {type(error).__name__}: {cause}") from error


def _as_ours(error: UnweightError | OSError | MemoryError) -> UnweightError:
    if isinstance(error, MemoryError):
        return UnweightError("out of memory", code="out_of_memory")
    return system_error(error) if isinstance(error, OSError) else error


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"Warning: {plain(record.getMessage())}", err=True)


@contextmanager
def _warnings_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("unweight"), _WarningPrinter(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _terminate_cleanly() -> Iterator[None]:
    """A cancelled CI job sends SIGTERM. Treating it as Ctrl-C lets partial output be removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def progress_bars() -> Iterator["Progress"]:
    """Bars on stderr, if it is a terminal. They vanish when the work ends."""
    if not sys.stderr.isatty():  # Importing rich would only cost time.
        from unweight.files.progress import silent

        yield silent
        return
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description:<11}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    )

    def start(label: str, total_bytes: int) -> "Advance":
        for task in bars.tasks:
            bars.update(task.id, visible=not task.finished)  # A store's work has many stages.
        return functools.partial(bars.advance, bars.add_task(plain(label), total=total_bytes))

    with bars:
        yield start
