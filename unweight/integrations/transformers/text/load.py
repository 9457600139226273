"""Loads a model that generates text, with its tokenizer and its chat template."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from unweight.bundle.side_files import side_files_of
from unweight.errors import UnweightError
from unweight.files.remote import RemoteFolder
from unweight.integrations.transformers.loading.pretrained import load_folder
from unweight.integrations.transformers.text.chat_template import read_chat_template
from unweight.integrations.transformers.text.generation import TextModel


@contextlib.contextmanager
def _holding_warnings() -> Iterator[None]:
    """Log warnings only once the block has succeeded, so that a refusal stands alone."""
    held: list[tuple[logging.Handler, logging.LogRecord]] = []
    with contextlib.ExitStack() as filters:
        for name in ("unweight", "transformers"):
            for handler in logging.getLogger(name).handlers:

                def hold(record: logging.LogRecord, handler: logging.Handler = handler) -> bool:
                    held.append((handler, record))
                    return False

                handler.addFilter(hold)
                filters.callback(handler.removeFilter, hold)
        yield
    for handler, record in held:
        handler.handle(record)


@_holding_warnings()
def load_text_model(
    folder: Path | RemoteFolder,
    *,
    needs_chat: bool = False,
    keeps_cache: bool = False,
    **options: Any,
) -> TextModel:
    """The model in `folder`, ready to generate. `options` go to `from_pretrained`."""
    transformers.logging.disable_progress_bar()
    # transformers' own error for a wrong shape names no tensor.
    model, info = load_folder(
        folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    if info["mismatched_keys"]:
        name, stored, needed = min(info["mismatched_keys"])
        raise UnweightError(
            f"{folder}: has {name} of shape {list(stored)}, and its config needs {list(needed)}"
        )
    if obstacle := _text_obstacle(model):
        raise UnweightError(f"{folder}: holds a {type(model).__name__}, which {obstacle}")
    tokenizer = read_tokenizer(side_files := side_files_of(folder))
    template = read_chat_template(side_files, model.config, tokenizer)
    if needs_chat and not template:
        raise UnweightError(
            f"{folder}: has no chat template, so it cannot hold a conversation or take --system"
        )
    exact = options.get("exact", False)
    return TextModel(model, tokenizer, template, exact=exact, keeps_cache=keeps_cache)


def _text_obstacle(model: Any) -> str | None:
    """Why `model` cannot answer text with text, if its class shows that."""
    if not (model.can_generate() and "text" in getattr(model, "output_modalities", "text")):
        return "cannot generate text"
    if model.main_input_name != "input_ids":
        return f"takes {model.main_input_name} and not a text"
    return None


def read_tokenizer(folder: Path) -> Any:
    try:
        # If mistral-common is installed, transformers would use it and ignore the chat template.
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # The tokenizers library raises no narrower kind.
        cause = str(error).strip().partition("\n")[0].removesuffix(" from one of: ")
        raise UnweightError(f"{folder}: has no tokenizer that loads: {cause}") from error
