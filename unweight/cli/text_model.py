"""What `generate`, `chat` and `serve` share: their options, and loading the model."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from unweight.cli.console import blaming
from unweight.cli.options import (
    PATH,
    device_option,
    moved_base_option,
    revision_option,
)
from unweight.codec.forms import RESIDENT_FORMS
from unweight.cores import usable_cores

if TYPE_CHECKING:
    from unweight.checkpoint.hub import Location
    from unweight.integrations.transformers.text.generation import TextModel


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


loading_options = _together(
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
answer_options = _together(
    click.option(
        "--max-new-tokens",
        type=click.IntRange(min=1),
        metavar="N",
        help="The longest answer.  [default: until it ends, or the context is full]",
    ),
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


def locate_model(bundle: str, revision: str | None) -> "Location":
    from unweight.checkpoint import hub, repo_files

    return hub.locate(bundle, revision, select=repo_files.to_load)


@contextlib.contextmanager
def running(location: "Location", threads: int | None, **options: Any) -> Iterator["TextModel"]:
    """Load a model for the block to use. A failure of either becomes one line."""
    from unweight.integrations.transformers.text.load import load_text_model

    _use_threads(threads)
    with blaming(location.folder, "cannot be loaded"):
        model = load_text_model(location.folder, **options)
    with blaming(location.folder, "cannot generate text"):
        yield model


def _use_threads(threads: int | None) -> None:
    import torch

    # torch counts physical cores and follows OMP_NUM_THREADS, but knows nothing of a CPU quota.
    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))
