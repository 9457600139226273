"""Makes `get_memory_footprint`, of transformers and diffusers, count the compressed bytes."""

from torch import nn

from unweight.torch.tables import tables_of
from unweight.torch.weight.parameter import packed_of


class Footprint:
    """A model's own `get_memory_footprint`."""

    def __init__(self, model: nn.Module) -> None:
        self._contents = tables_of(model)

    def __call__(self, return_buffers: bool = True) -> int:
        tensors = [
            *self._contents.parameters(),
            *(self._contents.buffers() if return_buffers else ()),
        ]
        return sum((packed_of(tensor) or tensor).nbytes for tensor in tensors)


def correct_footprints(model: nn.Module) -> None:
    """Replace `get_memory_footprint` on the modules with compressed weights, and no others."""
    for module in model.modules():
        if hasattr(type(module), "get_memory_footprint"):
            vars(module).pop("get_memory_footprint", None)
            if any(map(packed_of, module.parameters())):
                vars(module)["get_memory_footprint"] = Footprint(module)
