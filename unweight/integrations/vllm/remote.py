"""A bundle's URL as vLLM's model, which vLLM itself allows only with its own load formats."""

import functools
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from unweight.files.urls import is_url

# In the loader's extra config, which reaches every worker: each URL, by its side files' folder.
URLS_KEY = "urls"


def accept_urls() -> None:
    """Patch the engine's arguments, so that all of vLLM but our loader sees a local folder."""
    create_engine_config = EngineArgs.create_engine_config

    @functools.wraps(create_engine_config)
    def create_from_side_files(args: Any, *rest: Any, **options: Any) -> Any:
        if args.load_format == "unweight" and is_url(args.model):
            _use_side_files(args)
        return create_engine_config(args, *rest, **options)

    EngineArgs.create_engine_config = create_from_side_files


def _use_side_files(args: Any) -> None:
    from unweight.bundle.side_files import side_files_of
    from unweight.checkpoint import hub

    url, remote = args.model, hub.locate(args.model).folder
    args.model = str(side_files_of(remote))
    args.served_model_name = args.served_model_name or str(remote)
    if args.tokenizer == url:
        args.tokenizer = args.model
    extra = args.model_loader_extra_config or {}
    args.model_loader_extra_config = {**extra, URLS_KEY: {args.model: url}}
