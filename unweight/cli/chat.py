"""`unweight chat`."""

from typing import Any

import click

from unweight.cli.console import one_line_errors
from unweight.cli.text_model import answer_options, loading_options, locate_model, running
from unweight.errors import UnweightError


@click.command()
@click.argument("bundle")
@answer_options
@loading_options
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
        location = locate_model(bundle, revision)
        from unweight.cli.chat_loop import Chat
        from unweight.integrations.transformers.text.sampling import Sampling

        sampling = Sampling(*(options.pop(name) for name in ("temperature", "top_p", "seed")))
        with running(location, needs_chat=True, keeps_cache=True, **options) as model:
            conversation = Chat(model, system, max_new_tokens, sampling)
            conversation.run()
        if conversation.unsent:
            raise UnweightError(
                f"{conversation.unsent} of its messages got no answer", path="stdin"
            )
