"""generate, chat and serve: the commands that answer with text."""

import contextlib
import dataclasses
import logging
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from unweight.cli import show
from unweight.cli.bundles import PATH, moved_base_option, revision_option
from unweight.cli.console import Report, one_line_errors, plain, reporting, wants_json
from unweight.cli.running import blaming, device_option
from unweight.codec.forms import RESIDENT_FORMS
from unweight.cores import usable_cores
from unweight.errors import UnweightError
from unweight.system import END_OF_INPUT_KEYS

if TYPE_CHECKING:
    from unweight.bundle.hub import Location
    from unweight.integrations.transformers.text.generation import TextModel

logger = logging.getLogger(__name__)

Decorator = Callable[[Callable[..., Any]], Any]


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _check_finite(context: click.Context, option: click.Parameter, value: float | None) -> Any:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("must be a number")
    return value


def _check_key(context: click.Context, option: click.Parameter, key: str | None) -> str | None:
    # An unset shell variable must not leave the server open.
    if key is not None and not key.strip():
        raise click.BadParameter("is empty")
    return key and key.strip()


_loading_options = _together(
    click.option("--exact", is_flag=True, help="Match the original's logits bit for bit. Slower."),
    click.option(
        "--resident",
        type=click.Choice(list(RESIDENT_FORMS)),
        default="palette",
        show_default=True,
        help="huffman takes a tenth less memory, and is a little slower.",
    ),
    device_option,
    click.option("--plan", type=PATH, metavar="FILE", help="A plan from `unweight tune`."),
    click.option(
        "--threads", type=click.IntRange(1, 1024), metavar="N", help="[default: the cores]"
    ),
    moved_base_option,
    revision_option,
)
_answer_options = _together(
    click.option("--system", metavar="TEXT", help="Instructions that the model is to follow."),
    click.option(
        "--temperature",
        type=click.FloatRange(min=0),
        metavar="T",
        callback=_check_finite,
        help="0 always picks the likeliest token.  [default: the model's]",
    ),
    click.option(
        "--top-p",
        type=click.FloatRange(0, 1),
        metavar="P",
        callback=_check_finite,
        help="Sample among the likeliest tokens whose chances add up to P.  [default: the model's]",
    ),
    click.option(
        "--seed", type=click.IntRange(0, (1 << 32) - 1), metavar="N", help="Sample repeatably."
    ),
)


def _locate(bundle: str, revision: str | None) -> "Location":
    from unweight.bundle import hub, repo_files

    return hub.locate(bundle, revision, select=repo_files.to_load)


@contextlib.contextmanager
def _running(location: "Location", threads: int | None, **options: Any) -> Iterator["TextModel"]:
    """Load a model for the block to use. A failure of either becomes one line."""
    from unweight.integrations.transformers.text.load import load_text_model

    _use_threads(threads)
    with blaming(location.path, "cannot be loaded"):
        model = load_text_model(location.path, **options)
    with blaming(location.path, "cannot generate text"):
        yield model


def _use_threads(threads: int | None) -> None:
    import torch

    # torch counts physical cores and follows OMP_NUM_THREADS, but knows nothing of a CPU quota.
    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))


def _read_prompt() -> str:
    if sys.stdin and sys.stdin.isatty():
        click.echo(f"Type the prompt, and end it with {END_OF_INPUT_KEYS} on a new line.", err=True)
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if sys.stdin else ""
    except UnicodeDecodeError:
        raise UnweightError("stdin: is not UTF-8 text") from None
    if "\0" in text:  # As UTF-16 with no byte order mark has.
        raise UnweightError("stdin: is not UTF-8 text")
    if not text.strip():
        raise click.UsageError("give a PROMPT, or write one to stdin")
    return text.replace("\r\n", "\n").rstrip("\n")


@click.command()
@click.argument("bundle")
@click.argument("prompt", required=False)
@click.option(
    "--max-new-tokens", type=click.IntRange(min=1), default=128, show_default=True, metavar="N"
)
@_answer_options
@_loading_options
@reporting(show.generated)
def generate(
    bundle: str,
    prompt: str | None,
    max_new_tokens: int,
    system: str | None,
    revision: str | None,
    **options: Any,
) -> Report:
    """Stream an answer to PROMPT from the compressed weights.

    BUNDLE may also be a plain model, which is compressed as it loads. With no PROMPT, it is read
    from stdin.
    """
    location = _locate(bundle, revision)
    prompt = _read_prompt() if prompt is None else prompt
    from unweight.cli.answer_printer import AnswerPrinter
    from unweight.integrations.transformers.text.sampling import Sampling

    sampling = Sampling(*(options.pop(name) for name in ("temperature", "top_p", "seed")))
    write: Callable[[str], None] = (lambda text: None) if wants_json() else AnswerPrinter()
    with _running(location, needs_chat=system is not None, **options) as model:
        done = model.generate(model.encode_prompt(prompt, system), max_new_tokens, write, sampling)
    if model.fills_context(done):
        write("\n")
        logger.warning(
            f"the answer was cut at the model's context of {model.context_tokens} tokens"
        )
    elif done.reasoning and not (done.text or done.is_complete):
        write("")
        logger.warning("the model was still reasoning; give it more with --max-new-tokens")
    return dataclasses.asdict(done)


@click.command()
@click.argument("bundle")
@click.option(
    "--max-new-tokens",
    type=click.IntRange(min=1),
    metavar="N",
    help="For each answer.  [default: until the context is full]",
)
@_answer_options
@_loading_options
def chat(
    bundle: str,
    max_new_tokens: int | None,
    system: str | None,
    revision: str | None,
    **options: Any,
) -> None:
    """Talk with BUNDLE in the terminal.

    BUNDLE may also be a plain model, which is compressed as it loads. Type /help for the commands,
    and /exit to leave.
    """
    with one_line_errors():
        location = _locate(bundle, revision)
        from unweight.cli.chat import Chat
        from unweight.integrations.transformers.text.sampling import Sampling

        sampling = Sampling(*(options.pop(name) for name in ("temperature", "top_p", "seed")))
        with _running(location, needs_chat=True, keeps_cache=True, **options) as model:
            Chat(model, system, max_new_tokens, sampling).run()


@click.command()
@click.argument("bundle")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="H",
    help="With no --api-key, anyone who can reach it can use it.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, metavar="N")
@click.option(
    "--api-key",
    envvar="UNWEIGHT_API_KEY",
    show_envvar=True,
    metavar="KEY",
    callback=_check_key,
    help="What clients must send.",
)
@_loading_options
def serve(
    bundle: str, host: str, port: int, api_key: str | None, revision: str | None, **options: Any
) -> None:
    """Serve BUNDLE with OpenAI's chat interface.

    BUNDLE may also be a plain model, which is compressed as it loads.
    """
    with one_line_errors():
        from unweight.serve.run import base_url, listen, run_server

        # First, so that a port in use costs no download and no loading.
        with listen(host, port, has_key=bool(api_key)) as listener:
            location = _locate(bundle, revision)
            name = bundle if location.hub else location.name
            with _running(location, needs_chat=True, keeps_cache=True, **options) as model:
                model.check()
            click.echo(plain(f"Serving {name} at {base_url(host, listener)}"), err=True)
            run_server(listener, model, name, api_key)
