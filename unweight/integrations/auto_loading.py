"""Makes the stock `from_pretrained` open bundles. It is the only patch to another library.

transformers has public ways to add a quantizer or a model class, but both are chosen by a model's
config, which a bundle keeps byte for byte.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from unweight.bundle import hub
from unweight.bundle.checkpoint import is_bundle
from unweight.bundle.roles import MANIFEST_NAME
from unweight.integrations import diffusers as our_diffusers
from unweight.integrations.transformers.loading import pretrained
from unweight.torch.loading.install import Installer
from unweight.torch.loading.source import HUB_OPTIONS, Source

# Where sentence-transformers keeps the base class of its modules, in new releases and in old.
_SENTENCE_MODULES = ("sentence_transformers.base.modules", "sentence_transformers.models")


def enable_auto_loading() -> None:
    """From now on the `from_pretrained` of transformers and diffusers opens a bundle, compressed.

    Anything that is not a bundle loads as before. Calling this again does nothing.
    """
    import transformers

    _patch(transformers.PreTrainedModel, "from_pretrained", _load_transformers)
    if find_spec("diffusers"):
        import diffusers

        _patch(diffusers.DiffusionPipeline, "from_pretrained", _load_diffusers)
        _patch(diffusers.ModelMixin, "from_pretrained", _load_diffusers)


def _patch(owner: Any, method: str, load: Callable[..., Any]) -> None:
    """Send the calls of a class method that name a bundle to `load`."""
    stock = vars(owner)[method].__func__
    if hasattr(stock, "opens_bundles"):
        return
    first = list(inspect.signature(stock).parameters)[1]

    @functools.wraps(stock)
    def patched(cls: Any, *args: Any, **kwargs: Any) -> Any:
        given: Any = args[0] if args else kwargs.get(first)
        if isinstance(given, our_diffusers.Opened) or not _names_a_bundle(given, kwargs):
            return stock(cls, *args, **kwargs)
        for unused in (first, "proxies"):
            kwargs.pop(unused, None)
        if os.path.isdir(given):
            kwargs.pop("revision", None)  # Callers pass "main" whatever the model.
        return load(cls, os.fspath(given), args[1:], kwargs)

    patched.opens_bundles = True  # type: ignore[attr-defined]
    setattr(owner, method, classmethod(patched))


def _load_transformers(cls: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # sentence-transformers is slow to import, and loads its transformer before its other modules.
    if home := next(filter(None, map(sys.modules.get, _SENTENCE_MODULES)), None):
        _patch(home.Module, "load_torch_weights", _load_sentence_module)
    return pretrained.load(Source(name, kwargs), name, Installer(), kwargs, cls, args)


def _load_diffusers(cls: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return our_diffusers.load(Source(name, kwargs), name, Installer(), kwargs, cls)


def _load_sentence_module(cls: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A small module after the transformer, such as a projection. It stays dense."""
    kwargs.update(zip(["subfolder"], args, strict=False), cache_dir=kwargs.get("cache_folder"))
    source = Source(name, kwargs)
    source.check_side_files()
    weights = {key: tensor() for key, tensor in source.tensors().items()}
    if (model := kwargs.get("model")) is None:
        return weights
    model.load_state_dict(weights)
    return model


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
