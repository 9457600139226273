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
from unweight.plans import check_resident, read_plan
from unweight.torch import parallel, planning, require, stored
from unweight.torch.convert import Weight, connect_layers, convertible_weights, report_dense
from unweight.torch.dense_loading import load_dense
from unweight.torch.matrix import Packed
from unweight.torch.packing import pack, prepare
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
        return chosen.resident_of(weight.owners, resident) if chosen else resident

    sizes = {w.tensor(): _expected_bytes(w.shape, form_of(w)) for w in weights}
    placement = Placement(model, device_map, max_memory, sizes)
    sharding = parallel.Sharding(model, weights) if is_parallel else None
    del sizes
    if not sharding:
        prepare((w.tensor(), placement.device_of(w.path), form_of(w)) for w in weights)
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
