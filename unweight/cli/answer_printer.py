"""Prints an answer as it is generated."""

import click

from unweight.cli.console import plain
from unweight.integrations.transformers.text.reasoning import Reasoning


class AnswerPrinter:
    """Prints the pieces of one answer to stdout, and those of its reasoning to stderr, dimmed."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def __call__(self, piece: str) -> None:
        was_reasoning, self._is_reasoning = self._is_reasoning, isinstance(piece, Reasoning)
        # Whatever could drive a terminal is escaped.
        text = "".join(c if c in "\n\t" or c > "\x9f" else plain(c) for c in piece)
        if self._is_reasoning:
            click.secho(text, nl=False, err=True, dim=True)
            return
        if was_reasoning:
            click.echo("\n", err=True)
        click.echo(text, nl=False)
