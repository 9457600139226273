"""Loads a transformers model from a bundle.

transformers does the loading, from a state dict whose matrices are lazy. So it renames keys, ties
weights and builds buffers exactly as it would for the original, and reads no matrix to do so.
"""

import math
import os
from pathlib import Path
from typing import Any

import torch

from unweight.codec.layout import padded
from unweight.errors import UnweightError
from unweight.plans import check_resident, layer_of, read_plan
from unweight.torch import parallel, planning, require, stored
from unweight.torch.convert import Weight, connect_layers, convertible_weights, report_dense
from unweight.torch.matrix import Packed
from unweight.torch.packing import pack
from unweight.torch.placement import Placement
from unweight.torch.sources import Source

# For placing a weight before it is packed: a little over what trained models take on a GPU.
EXPECTED_BITS = {"palette": 12.3, "huffman": 11.0}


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
    device_map, max_memory = kwargs.pop("device_map", None), kwargs.pop("max_memory", None)
    if is_parallel := "tp_plan" in kwargs and kwargs["tp_plan"] is not None:
        if kwargs.pop("tp_plan") != "auto" or device_map is not None:
            raise ValueError('tp_plan must be "auto", with no device_map')
        device_map = parallel.join_ranks()
    chosen = None if plan is None else read_plan(Path(plan))
    source = Source(bundle, kwargs)
    source.check_side_files()
    wants_info = kwargs.pop("output_loading_info", False)
    model, info = load_dense(source.folder, source.state_dict(), kwargs)
    if info["missing_keys"]:
        # transformers would fill it with random values.
        raise UnweightError(
            f"{source.folder}: has no {min(info['missing_keys'])}, "
            f"which {type(model).__name__} needs"
        )

    weights = convertible_weights(model)
    if chosen:
        chosen.check_model(
            {
                path: (w.shape[0], w.shape[1])
                for w in weights
                for path in w.owners
                if len(w.shape) == 2
            }
        )

    def form_of(weight: Weight) -> str:
        is_hard = chosen and any(layer_of(path) in chosen.hard_layers for path in weight.owners)
        return "huffman" if is_hard else resident

    sizes = {w.tensor(): _expected_bytes(w.shape, form_of(w)) for w in weights}
    placement = Placement(model, device_map, max_memory, sizes)
    sharding = parallel.Sharding(model, weights) if is_parallel else None
    del sizes
    for weight in weights:
        shard = sharding.shards.get((weight.path, weight.name)) if sharding else None
        packed = _pack_shard(weight, shard, placement.device_of(weight.path), form_of(weight))
        weight.install(packed, exact)
    stored.materialize(model)
    connect_layers(model)
    if sharding:
        sharding.connect(model)
    placement.apply(model)
    if chosen:
        planning.check_hardware(chosen, model.device)
        planning.set_choices(planning.linears_by_knob(model), chosen.batches)
    report_dense(model, str(source.folder), least_share=0.1)
    model.name_or_path = model.config.name_or_path = os.fspath(bundle)
    return (model, info) if wants_info else model


def _expected_bytes(shape: tuple[int, ...], resident: str) -> int:
    *experts, rows, columns = shape
    weights = math.prod(experts) * padded(rows, 16) * padded(columns, 64)
    return int(weights * EXPECTED_BITS[resident] / 8) + (16 << 10)


def _pack_shard(
    weight: Weight, shard: parallel.Shard | None, device: torch.device, resident: str
) -> Packed:
    tensor, experts = weight.tensor(), None
    if shard and tensor.ndim == 3:
        experts = slice(shard.start, shard.start + shard.size)
    elif shard:
        tensor = tensor.narrow(*shard)
    return pack(tensor, device, resident, weight.halves, experts)


def quieten_transformers() -> None:
    """For commands, which report their own progress."""
    require("transformers")
    import transformers

    transformers.logging.disable_progress_bar()


def load_dense(
    folder: Path, state_dict: dict[str, torch.Tensor] | None, kwargs: dict[str, Any]
) -> Any:
    """The model and its loading information. With no `state_dict`, `folder` has the weights."""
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
        folder if state_dict is None else None,
        config=config,
        state_dict=state_dict,
        output_loading_info=True,
        **kwargs,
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
