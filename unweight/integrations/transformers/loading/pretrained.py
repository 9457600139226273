"""Loads a transformers model, compressed, from a bundle or a plain folder.

transformers does the loading, from a state dict whose matrices are lazy. So it renames keys, ties
weights and builds buffers exactly as it would for the original, and reads no matrix to do so.
"""

import json
import math
import os
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from unweight.codec.forms import RESIDENT_FORMS
from unweight.codec.layout import padded
from unweight.errors import UnweightError
from unweight.files.remote import RemoteFolder
from unweight.integrations.connect import connect
from unweight.integrations.own_loaders import has_own_loader, run_own_loader
from unweight.integrations.transformers.decoder.attach import attach_fast_paths
from unweight.integrations.transformers.loading.dense import identify, load_dense
from unweight.torch.loading import tensor_parallel
from unweight.torch.loading.device_map import DeviceMap
from unweight.torch.loading.install import Installer, Job, report_dense
from unweight.torch.loading.parameters import ModelParameter, compressible_parameters
from unweight.torch.loading.source import ADAPTER_WEIGHTS, Source
from unweight.torch.loading.tensors import StreamedTensor, UnreadTensor, read_remaining

ADAPTER_CONFIG = "adapter_config.json"


def load_folder(
    folder: Path | RemoteFolder,
    resident: str = "palette",
    exact: bool = False,
    plan: str | Path | None = None,
    **kwargs: Any,
) -> Any:
    """`unweight.from_pretrained`, for a folder that must hold a transformers model."""
    installer = Installer(resident, exact, plan)
    return load(Source(folder, kwargs), str(folder), installer, kwargs)


def load(
    source: Source,
    name: str,
    installer: Installer,
    kwargs: dict[str, Any],
    model_class: Any = None,
    model_args: Sequence[Any] = (),
    *,
    in_own_loader: bool = False,
) -> Any:
    """What transformers' `from_pretrained` would return for `source`, which the user calls `name`.

    The model is of `model_class`, or else of the class that its config names. `in_own_loader`
    says that the call has come through that class's own `from_pretrained`.
    """
    source.check_side_files()
    wants_info = kwargs.pop("output_loading_info", False)
    adapter_name = kwargs.pop("adapter_name", "default")
    adapter = source if ADAPTER_CONFIG in source.names else None
    # The Auto classes name an adapter here once they have gone on to its base model.
    elsewhere = (kwargs.pop("adapter_kwargs", None) or {}).get("_adapter_model_path") or name
    if os.fspath(elsewhere) != name:
        adapter = Source(elsewhere, dict(source.hub_access))
        adapter.check_side_files()
    if adapter is source and "config.json" not in source.names:
        name = _base_of(source)
        source = Source(name, dict(source.hub_access))
        source.check_side_files()
    if kwargs.get("gguf_file") is not None:
        raise UnweightError(f"{name}: gguf_file is for transformers itself to load")
    if "config.json" not in source.names and not kwargs.get("config"):
        source.tensors()  # Its error says more, such as which subfolder holds a model.
    load_base = _load_base if in_own_loader else _load_as_its_class_does
    model, info = load_base(source, installer, kwargs, model_class, model_args)
    model.name_or_path = model.config.name_or_path = name
    if adapter:
        _load_adapter(model, adapter, adapter_name)
    return (model, info) if wants_info else model


def _load_as_its_class_does(
    source: Source,
    installer: Installer,
    kwargs: dict[str, Any],
    model_class: Any,
    model_args: Sequence[Any],
) -> tuple[Any, dict[str, Any]]:
    """`_load_base`, inside the `from_pretrained` of a class that has one of its own."""
    from transformers import PreTrainedModel

    kind = model_class or identify(source.folder, kwargs, None)[0]
    if not has_own_loader(kind, PreTrainedModel):
        return _load_base(source, installer, kwargs, model_class, model_args)
    info: dict[str, Any] = {}

    def load_part(part_class: Any, folder: Path, args: Any, options: dict[str, Any]) -> Any:
        wants_info = options.pop("output_loading_info", False)
        inner = folder.relative_to(source.folder)
        part = source.part(inner.as_posix()) if inner.parts else source
        model, found = _load_base(part, installer, options, part_class, args)
        info.update(found)
        return (model, found) if wants_info else model

    call = partial(kind.from_pretrained, str(source.folder), *model_args, **kwargs)
    model = run_own_loader(call, PreTrainedModel, source.folder, load_part)
    if not info:
        raise UnweightError(
            f"{source}: {kind.__name__} reads its weights in a way of its own; load the "
            "plain model with it, and call compress_model"
        )
    return model, info


def _load_base(
    source: Source,
    installer: Installer,
    kwargs: dict[str, Any],
    model_class: Any,
    model_args: Sequence[Any],
) -> tuple[Any, dict[str, Any]]:
    _, config, _ = identify(source.folder, kwargs, model_class)
    configs = config, config.get_text_config(decoder=True)
    stored = next(filter(None, (getattr(c, "quantization_config", None) for c in configs)), None)
    if stored or kwargs.get("quantization_config") is not None:
        return _load_quantized(source, installer, kwargs, model_class, model_args, stored)
    device_map, max_memory = kwargs.pop("device_map", None), kwargs.pop("max_memory", None)
    if is_parallel := kwargs.get("tp_plan") is not None:
        if kwargs.pop("tp_plan") != "auto" or device_map is not None:
            raise ValueError('tp_plan must be "auto", with no device_map')
        device_map = tensor_parallel.join_ranks()
    read = partial(_state_dict, source)
    model, info = load_dense(source.folder, kwargs, read, model_class, model_args)
    parameters = _loaded_matrices(source, model, info, model_class)

    sizes = {p.tensor(): _expected_bytes(p.shape, installer.resident_of(p)) for p in parameters}
    devices = DeviceMap(model, device_map, max_memory, sizes)
    del sizes
    sharding = tensor_parallel.Sharding(model, parameters) if is_parallel else None
    shards = sharding.shards if sharding else {}
    jobs = [Job(p, devices.device_of(p.path), shard=shards.get(p.name)) for p in parameters]
    installer.install(installer.pack(jobs))
    read_remaining(model)
    connect(model)
    attach_fast_paths(model)
    if sharding:
        sharding.connect(model)
    devices.apply(model)
    installer.apply_plan(model)
    report_dense(model, str(source), min_share=0.1)
    return model, info


def _load_quantized(
    source: Source,
    installer: Installer,
    kwargs: dict[str, Any],
    model_class: Any,
    model_args: Sequence[Any],
    stored: Any,
) -> tuple[Any, dict[str, Any]]:
    """Has transformers load and place the model, and compresses what its quantizer left BF16.

    `stored` is the quantization config of the checkpoint, if it has one.
    """
    settings = stored if isinstance(stored, dict) else getattr(stored, "__dict__", {})
    if settings.get("quant_method") == "torchao":  # Its quantizer opens the files itself.
        raise UnweightError(
            f"{source}: is quantized with torchao; load the plain model with transformers"
        )
    if kwargs.get("tp_plan") is not None:
        raise UnweightError(f"{source}: a quantized model cannot take tp_plan")

    def read(config: Any) -> dict[str, Tensor]:
        """A quantizer's kernels need real memory, so each tensor is read as it is reached."""
        return {
            name: StreamedTensor.of(t.source, t.shape) if isinstance(t, UnreadTensor) else t
            for name, t in _state_dict(source, config).items()
        }

    try:
        model, info = load_dense(source.folder, kwargs, read, model_class, model_args)
    except ImportError as error:  # The quantizer's package is missing.
        raise UnweightError(f"{source}: {' '.join(str(error).split())}") from error
    parameters = _loaded_matrices(source, model, info, model_class)
    installer.install(installer.pack([Job(p, p.tensor().device) for p in parameters]))
    read_remaining(model)
    connect(model)
    attach_fast_paths(model)
    installer.apply_plan(model)
    report_dense(model, str(source), min_share=0.1)
    return model, info


def _loaded_matrices(
    source: Source, model: Any, info: dict[str, Any], model_class: Any
) -> list[ModelParameter]:
    """The parameters to compress. It raises if the checkpoint lacks a weight."""
    kind = type(model).__name__
    # transformers fills a missing weight with random values, which is right only for a new head.
    if info["missing_keys"] and (not model_class or kind in (model.config.architectures or ())):
        raise UnweightError(f"{source}: has no {min(info['missing_keys'])}, which {kind} needs")
    new = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    return [p for p in compressible_parameters(model) if p.name not in new]


def _state_dict(source: Source, config: Any) -> dict[str, Tensor]:
    """The state dict in the files that transformers would read for this config."""
    named = getattr(config, "transformers_weights", None)
    tensors = source.tensors([named] if named else [])
    for extra in getattr(type(config), "extra_files", ()):
        tensors |= source.tensors([extra]) if extra in source.names else {}
    return source.state_dict(tensors)


def _expected_bytes(shape: Sequence[int], resident: str) -> int:
    *experts, rows, columns = shape
    weights = math.prod(experts) * padded(rows, 16) * padded(columns, 64)
    return int(weights * RESIDENT_FORMS[resident].expected_bits / 8) + (16 << 10)


def _base_of(adapter: Source) -> str:
    file = adapter.folder / ADAPTER_CONFIG
    try:
        base = json.loads(file.read_bytes())["base_model_name_or_path"]
    except (ValueError, LookupError, TypeError):
        base = None
    if not isinstance(base, str) or not base:
        raise UnweightError(f"{file}: names no base model, and the folder holds none")
    return base


def read_adapter(source: Source) -> dict[str, Tensor]:
    """The dense weights of the PEFT adapter in `source`."""
    if ADAPTER_WEIGHTS not in source.names:
        raise UnweightError(
            f"{source}: has no {ADAPTER_WEIGHTS}; convert the adapter to safetensors"
        )
    return {key: tensor() for key, tensor in source.tensors([ADAPTER_WEIGHTS]).items()}


def _load_adapter(model: Any, source: Source, name: str) -> None:
    if not find_spec("peft"):
        raise UnweightError(f"{source}: holds an adapter, which needs peft; install it")
    import peft

    weights = read_adapter(source)
    config = peft.PeftConfig.from_pretrained(str(source.folder))
    model.load_adapter(adapter_name=name, peft_config=config, adapter_state_dict=weights)
