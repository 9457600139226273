"""`unweight generate`."""

import dataclasses
import logging
import sys
from collections.abc import Callable
from typing import Any

import click

from unweight.cli import show
from unweight.cli.console import Report, reporting, wants_json
from unweight.cli.text_model import answer_options, loading_options, locate_model, running
from unweight.errors import UnweightError
from unweight.system import END_OF_INPUT_KEYS

logger = logging.getLogger(__name__)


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
@answer_options
@loading_options
@reporting(show.generated)
def generate(
    bundle: str,
    prompt: str | None,
    max_new_tokens: int | None,
    system: str | None,
    revision: str | None,
    **options: Any,
) -> Report:
    """Stream an answer to PROMPT from the compressed weights.

    BUNDLE may also be a plain model, which is compressed as it loads. With no PROMPT, it is read
    from stdin.
    """
    location = locate_model(bundle, revision)
    prompt = _read_prompt() if prompt is None else prompt
    from unweight.cli.answer_printer import AnswerPrinter
    from unweight.integrations.transformers.text.sampling import Sampling

    sampling = Sampling(*(options.pop(name) for name in ("temperature", "top_p", "seed")))
    write: Callable[[str], None] = (lambda text: None) if wants_json() else AnswerPrinter()
    with running(location, needs_chat=system is not None, **options) as model:
        done = model.generate(model.encode_prompt(prompt, system), max_new_tokens, write, sampling)
    if model.fills_context(done):
        write("\n")
        logger.warning(
            f"the answer was cut at the model's context of {model.context_tokens} tokens"
        )
    elif done.reasoning and not (done.text or done.is_complete):
        write("")
        logger.warning("the model was still reasoning; give it more with --max-new-tokens")
    elif not (done.is_complete or max_new_tokens):
        write("\n")
        logger.warning(f"the answer was cut at {done.new_tokens} tokens; set --max-new-tokens")
    return dataclasses.asdict(done)
