"""`unweight serve`."""

import os
from typing import Any

import click

from unweight.cli.console import one_line_errors, plain
from unweight.cli.text_model import loading_options, locate_model, running

_KEY_VARIABLE = "UNWEIGHT_API_KEY"


def _check_filled(context: click.Context, option: click.Parameter, text: str) -> str:
    """Refuse an empty value, since an unset shell variable must not leave the server open."""
    if not text.strip():
        raise click.BadParameter("is empty")
    return text.strip()


def _check_key(context: click.Context, option: click.Parameter, key: str | None) -> str | None:
    if key is None:  # Click takes an empty variable for an unset one.
        key = os.environ.get(_KEY_VARIABLE)
    return None if key is None else _check_filled(context, option, key)


@click.command()
@click.argument("bundle")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="H",
    callback=_check_filled,
    help="With no --api-key, anyone who can reach it can use it.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, metavar="N")
@click.option(
    "--api-key",
    envvar=_KEY_VARIABLE,
    show_envvar=True,
    metavar="KEY",
    callback=_check_key,
    help="What clients must send.",
)
@loading_options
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
            location = locate_model(bundle, revision)
            name = bundle if location.hub else location.name
            with running(location, needs_chat=True, keeps_cache=True, **options) as model:
                model.check()
            click.echo(plain(f"Serving {name} at {base_url(host, listener)}"), err=True)
            run_server(listener, model, name, api_key, host)
