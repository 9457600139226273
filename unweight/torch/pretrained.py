"""Loads a transformers model from a bundle.

transformers does the loading, from a state dict whose matrices are lazy. So it renames keys, ties
weights and builds buffers exactly as it would for the original, and reads no matrix to do so.
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unweight.errors import UnweightError
from unweight.plans import check_resident, layer_of, read_plan
from unweight.torch import planning, require, stored
from unweight.torch.convert import Tied, convert_layers, convertible_layers, report_dense
from unweight.torch.matrix import PackedMatrix
from unweight.torch.sources import Source


def from_pretrained(
    bundle: str | os.PathLike[str],
    resident: str = "palette",
    exact: bool = False,
    plan: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Any:
    """The transformers model in `bundle`, a folder or a Hub id, with its matrices compressed.

    With `exact`, its logits are identical to those of the original in transformers. `plan` is a
    file from `unweight tune`: its hard layers are Huffman-resident whatever `resident` says. Other
    arguments are those of transformers' own `from_pretrained`.
    """
    check_resident(resident)
    require("transformers")
    device = one_device(kwargs.pop("device_map", None))
    chosen = None if plan is None else read_plan(Path(plan))
    source = Source(bundle, kwargs)
    source.check_side_files()
    wants_info = kwargs.pop("output_loading_info", False)
    model, info = _load(source.folder, source.state_dict(), kwargs)
    if info["missing_keys"]:
        # transformers would fill it with random values.
        raise UnweightError(
            f"{source.folder}: has no {min(info['missing_keys'])}, "
            f"which {type(model).__name__} needs"
        )

    if chosen:
        layers = {name: m for tied in convertible_layers(model) for name, m in tied.items()}
        chosen.check_model(planning.shapes_of(layers))
        planning.check_hardware(chosen, device)

    def pack(weight: torch.Tensor, tied: Tied) -> PackedMatrix:
        is_hard = chosen and any(layer_of(name) in chosen.hard_layers for name in tied)
        return stored.pack(weight, device, "huffman" if is_hard else resident)

    convert_layers(model, pack, exact)
    if chosen:
        planning.set_choices(planning.linears_by_knob(model), chosen.batches)
    stored.materialize(model)
    nn.Module.to(model, device)  # transformers' own `to` refuses some quantized models.
    report_dense(model, str(source.folder), least_share=0.1)
    model.name_or_path = model.config.name_or_path = os.fspath(bundle)
    return (model, info) if wants_info else model


def quieten_transformers() -> None:
    """For commands, which report their own progress."""
    require("transformers")
    import transformers

    transformers.logging.disable_progress_bar()


def one_device(device_map: Any) -> torch.device:
    """transformers would move each matrix as a dense one, so the model is placed afterwards."""
    if isinstance(device_map, dict) and len(set(device_map.values())) == 1:
        device_map = next(iter(device_map.values()))
    if device_map == "auto":
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(device_map, int):
        device_map = f"cuda:{device_map}"
    try:
        device = torch.device(device_map or "cpu")
    except (TypeError, RuntimeError):
        raise UnweightError(f"device_map must name one device, not {device_map!r:.80}") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UnweightError(f"{device}: torch finds no GPU; `unweight doctor` says more")
    return device


def _load(folder: Path, state_dict: dict[str, torch.Tensor], kwargs: dict[str, Any]) -> Any:
    import transformers

    config, trusts_code = kwargs.pop("config", None), kwargs.get("trust_remote_code")
    if not isinstance(config, transformers.PreTrainedConfig):
        config, kwargs = _read_config(Path(config or folder), kwargs)
    names = config.architectures or []
    model_class: Any = getattr(transformers, names[0], None) if names else None
    own_classes = [
        r for k, r in getattr(config, "auto_map", {}).items() if k.startswith("AutoModel")
    ]
    if own_classes and trusts_code:
        reference = next((r for r in own_classes if r.rpartition(".")[2] in names), own_classes[0])
        model_class = transformers.dynamic_module_utils.get_class_from_dynamic_module(
            reference, folder
        )
    if model_class is None:
        for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
            model_class = model_class or mapping.get(type(config), None)
    if model_class is None:
        raise UnweightError(f"{folder}: transformers has no model for {type(config).__name__}")
    if model_class.can_generate() and kwargs.get("generation_config") is None:
        kwargs["generation_config"] = _read_generation_config(folder, config)
    return model_class.from_pretrained(
        None, config=config, state_dict=state_dict, output_loading_info=True, **kwargs
    )


def _read_config(path: Path, kwargs: dict[str, Any]) -> Any:
    """The config with the overrides among `kwargs` applied, and the rest of `kwargs`."""
    import transformers

    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise UnweightError(f"{file}: is missing; compress the model's whole folder")
    # Only the loader can resolve dtype="auto", so a config must not swallow it.
    dtypes = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
    kwargs.setdefault("trust_remote_code", False)
    try:
        config, rest = transformers.AutoConfig.from_pretrained(
            path, return_unused_kwargs=True, **kwargs
        )
    except (OSError, ValueError) as error:
        raise UnweightError(f"{file}: {str(error).splitlines()[0]}") from error
    return config, rest | dtypes


def _read_generation_config(folder: Path, config: Any) -> Any:
    from transformers import GenerationConfig

    if (folder / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(folder)
    if (folder / "config.json").exists():  # Older models keep these settings here.
        return GenerationConfig.from_pretrained(
            folder, config_file_name="config.json", _from_model_config=True
        )
    return GenerationConfig.from_model_config(config)
