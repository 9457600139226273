"""Makes the stock loaders of other libraries open bundles, by patching them.

transformers has public ways to add a quantizer or a model class, but both are chosen by a model's
config, which a bundle keeps byte for byte.
"""

import functools
import importlib
import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from unweight.checkpoint import hub
from unweight.files.names import MANIFEST_NAME, is_bundle
from unweight.integrations import diffusers as our_diffusers
from unweight.integrations.transformers.loading import pretrained
from unweight.torch.loading.install import Installer
from unweight.torch.loading.source import ADAPTER_WEIGHTS, HUB_OPTIONS, Source

Function = Callable[..., Any]

# The modules of PEFT that each have a name of their own for `load_peft_weights`.
_PEFT_MODULES = (
    "peft",
    "peft.peft_model",
    "peft.utils",
    "peft.utils.hotswap",
    "peft.utils.save_and_load",
)
# Where sentence-transformers keeps the base class of its modules, in new releases and in old.
_SENTENCE_MODULES = ("sentence_transformers.base.modules", "sentence_transformers.models")


def enable_auto_loading() -> None:
    """Make the `from_pretrained` of transformers, diffusers and PEFT open bundles from now on.

    A model's matrices stay compressed. Anything that is not a bundle loads as before. Calling this
    again does nothing.
    """
    import transformers

    _patch(transformers.PreTrainedModel, "from_pretrained", _sending_to(_load_transformers))
    if find_spec("diffusers"):
        import diffusers

        for owner in (diffusers.DiffusionPipeline, diffusers.ModelMixin):
            _patch(owner, "from_pretrained", _sending_to(_load_diffusers))
    if find_spec("peft"):
        from transformers.integrations.peft import PeftAdapterMixin

        _patch(PeftAdapterMixin, "load_adapter", _loading_adapter)
        for module in map(importlib.import_module, _PEFT_MODULES):
            _patch(module, "load_peft_weights", _reading_peft_weights)


def _patch(owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    """Replace a function, a method or a class method by what `wrap` makes of it, once."""
    is_class_method = isinstance(stock := vars(owner)[name], classmethod)
    stock = stock.__func__ if is_class_method else stock
    if hasattr(stock, "opens_bundles"):
        return
    patched: Any = functools.wraps(stock)(wrap(stock))
    patched.opens_bundles = True
    setattr(owner, name, classmethod(patched) if is_class_method else patched)


def _sending_to(load: Function) -> Callable[[Function], Function]:
    """A wrapper of a class method, which sends the calls that name a bundle to `load`."""

    def wrap(stock: Function) -> Function:
        first = list(inspect.signature(stock).parameters)[1]

        def patched(cls: Any, *args: Any, **kwargs: Any) -> Any:
            given: Any = args[0] if args else kwargs.get(first)
            if isinstance(given, our_diffusers.Opened) or not _names_a_bundle(given, kwargs):
                return stock(cls, *args, **kwargs)
            for unused in (first, "proxies"):
                kwargs.pop(unused, None)
            if os.path.isdir(given):
                kwargs.pop("revision", None)  # Callers pass "main" whatever the model.
            return load(cls, os.fspath(given), args[1:], kwargs)

        return patched

    return wrap


def _load_transformers(cls: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # sentence-transformers is slow to import, and loads its transformer before its other modules.
    if home := next(filter(None, map(sys.modules.get, _SENTENCE_MODULES)), None):
        _patch(home.Module, "load_torch_weights", _sending_to(_load_sentence_module))
    source = Source(name, kwargs)
    return pretrained.load(source, name, Installer(), kwargs, cls, args, in_own_loader=True)


def _load_diffusers(cls: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return our_diffusers.load(Source(name, kwargs), name, Installer(), kwargs, cls)


def _load_sentence_module(cls: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Loads a small module that follows the transformer, such as a projection, dense."""
    kwargs.update(zip(["subfolder"], args, strict=False), cache_dir=kwargs.get("cache_folder"))
    source = Source(name, kwargs)
    source.check_side_files()
    weights = {key: tensor() for key, tensor in source.tensors().items()}
    if (model := kwargs.get("model")) is None:
        return weights
    model.load_state_dict(weights)
    return model


def _reading_peft_weights(stock: Function) -> Function:
    """Wraps PEFT's `load_peft_weights`, which reads only files and then renames their keys."""

    def patched(model_id: Any, *args: Any, **kwargs: Any) -> Any:
        if not _names_a_bundle(model_id, kwargs):
            return stock(model_id, *args, **kwargs)
        from safetensors.torch import save_file

        weights = _read_adapter(model_id, kwargs)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            save_file(weights, Path(folder, ADAPTER_WEIGHTS))
            return stock(folder, *args, **kwargs | {"subfolder": None})

    return patched


def _loading_adapter(stock: Function) -> Function:
    """Wraps transformers' `load_adapter`, which also takes the weights as a state dict."""

    def patched(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        given = call.arguments
        options = {
            "local_files_only": given.get("local_files_only"),
            **getattr(given.get("load_config"), "download_kwargs", {}),
            **(given.get("adapter_kwargs") or {}),
        }
        name = given.get("peft_model_id")
        if given.get("adapter_state_dict") is None and _names_a_bundle(name, options):
            given["adapter_state_dict"] = _read_adapter(name, options)
        return stock(*call.args, **call.kwargs)

    return patched


def _read_adapter(name: Any, options: dict[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in options.items() if value is not None}
    if os.path.isdir(name):
        options.pop("revision", None)
    source = Source(name, options)
    source.check_side_files()
    return pretrained.read_adapter(source)


def _names_a_bundle(given: Any, kwargs: dict[str, Any]) -> bool:
    if not isinstance(given, str | os.PathLike):
        return False
    if not hub.is_hub_id(os.fspath(given)):
        return is_bundle(Path(given))
    import huggingface_hub

    options = {key: kwargs[key] for key in HUB_OPTIONS if kwargs.get(key) is not None}
    try:
        huggingface_hub.hf_hub_download(os.fspath(given), MANIFEST_NAME, **options)
    except Exception:  # The stock loader meets the same trouble, and reports it in its own words.
        return False
    return True
