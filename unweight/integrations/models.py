"""The public functions on whole models."""

import os
import sys
from typing import Any, TypeVar

from unweight.files.urls import without_secrets
from unweight.integrations.connect import connect
from unweight.torch import require
from unweight.torch.loading.install import Installer, Job, report_dense, uninstall
from unweight.torch.loading.parameters import compressible_parameters
from unweight.torch.loading.source import Source, reject_unknown
from unweight.torch.loading.state import load_state
from unweight.torch.weight.sharing import unshare

# isort: split
import torch  # After unweight.torch, which says how to install it.
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def _connect(model: nn.Module) -> None:
    connect(model)
    if sys.modules.get("transformers"):  # If not, the model has none of its classes.
        from unweight.integrations.transformers.decoder.attach import attach_fast_paths

        attach_fast_paths(model)


def compress_model(model: Model, resident: str = "palette", exact: bool = False) -> Model:
    """Compress the BF16 Linear, Embedding and expert weights of `model` in place, and return it.

    Tied layers share one compressed matrix. A warning names the matrices that stay dense, and says
    why. The options are as in `Linear.from_linear`.
    """
    installer = Installer(resident, exact)
    jobs = [Job(p, p.tensor().device) for p in compressible_parameters(model)]
    if jobs:
        unshare(model, but=[job.tensor() for job in jobs])
    installer.install(installer.pack(jobs))
    _connect(model)
    report_dense(model, type(model).__name__)
    return model


def decompress_model(model: Model) -> Model:
    """Turn every compressed layer of `model` back into a plain one in place, and return it.

    A matrix is trainable again, unless it was frozen before compression or the user froze it since.
    """
    uninstall(model)
    _connect(model)
    return model


def load_model(
    model: Model,
    bundle: str | os.PathLike[str],
    resident: str = "palette",
    exact: bool = False,
    plan: str | os.PathLike[str] | None = None,
    *,
    device: torch.device | str | None = None,
    strict: bool = True,
    **options: Any,
) -> Model:
    """Give `model` the bundle's tensors, as its `load_state_dict` would, and return it.

    Its layers are compressed as by `compress_model`, with no dense copy on the way, so it may be on
    the meta device. Tensors keep the bundle's types. They go to `device`, or else to where the ones
    that they replace are, with the CPU for meta. Unless `strict` is false, the names must match
    both ways. On any error the model is left as it was. `options` are those of `iter_tensors`.
    """
    installer, source = Installer(resident, exact, plan), Source(bundle, options)
    reject_unknown("load_model", options)
    load_state(model, source.folder, source.tensors(), installer, device, strict)
    _connect(model)
    installer.apply_plan(model)
    report_dense(model, str(source), min_share=0.1)
    return model


def from_pretrained(
    bundle: str | os.PathLike[str],
    resident: str = "palette",
    exact: bool = False,
    plan: str | os.PathLike[str] | None = None,
    *,
    base: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Any:
    """The transformers model or diffusers pipeline in `bundle`, with its matrices compressed.

    `bundle` is a bundle or a plain model, as a folder or a Hub id, or a bundle's URL. With `exact`,
    the outputs are identical to the original's. `plan` is a file from `unweight tune`: its hard
    layers are Huffman-resident whatever `resident` says. `base` is where a delta's base now lies.
    Other arguments are those of the library's own `from_pretrained`.
    """
    installer = Installer(resident, exact, plan)
    require("transformers")
    kwargs["base"] = base
    source = Source(bundle, kwargs)
    from unweight.integrations import diffusers
    from unweight.integrations.transformers.loading import pretrained

    load: Any = diffusers.load if diffusers.is_in(source) else pretrained.load
    return load(source, without_secrets(os.fspath(bundle)), installer, kwargs)
