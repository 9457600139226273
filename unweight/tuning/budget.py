"""Chooses the hard layers that bring a model within a memory budget."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from unweight.codec.forms import RESIDENT_FORMS
from unweight.codec.layout import padded
from unweight.cuda.background import SLOTS
from unweight.plans import AUTO, Choice, Setting, layer_of, projection_of
from unweight.torch import backends
from unweight.torch.layers.linear import Linear
from unweight.torch.loading.parameters import parameters_of
from unweight.torch.weight.parameter import CompressedParameter, packed_of


class Footprint:
    """What a model would hold on `device`, for any mix of layers and any choices.

    That is its parameters and buffers, and scratch for weights in another form. Activations and the
    cache are not counted. Each matrix is really packed in each form, one at a time.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device, self._backend = device, backends.backend_for(device)
        self._layer_of: dict[CompressedParameter, str] = {}
        self._paths: dict[str, CompressedParameter] = {}  # Of the layers that hold a matrix.
        self._multiplied: dict[str, CompressedParameter] = {}
        self._sizes: dict[tuple[CompressedParameter, str], int] = {}
        self._other_bytes = sum(buffer.nbytes for buffer in model.buffers())
        for parameter in parameters_of(model):
            weight: Any = parameter.tensor()
            if not (packed := packed_of(weight)):
                self._other_bytes += weight.nbytes
                continue
            # A matrix that several layers share goes by the name of the first.
            self._layer_of[weight] = layer_of(parameter.path)
            for form in RESIDENT_FORMS:
                format = backends.format_for(device, form)
                self._sizes[weight, form] = backends.repack(packed, format).nbytes
            for owner in parameter.owners if weight.ndim == 2 else ():
                self._paths[owner.path] = weight
                if isinstance(owner.module, Linear):
                    self._multiplied[owner.path] = weight

    def _form_of(self, weight: CompressedParameter, hard: Collection[str]) -> str:
        return "huffman" if self._layer_of[weight] in hard else "palette"

    def place(self, hard: Collection[str]) -> None:
        """Move the compressed weights to the device, in the forms of this mix."""
        for weight in self._layer_of:
            assert weight.packed
            packed = backends.place(weight.packed, self._device, self._form_of(weight, hard))
            weight.become(CompressedParameter.of(packed, weight.store.name, weight.dtype))

    def weight_bytes(self, hard: Collection[str]) -> int:
        sizes = (self._sizes[weight, self._form_of(weight, hard)] for weight in self._layer_of)
        return self._other_bytes + sum(sizes)

    def scratch_bytes(
        self, hard: Collection[str], tokens: int, choices: Mapping[Setting, Choice]
    ) -> int:
        in_line, in_slots, prefetches = 0, Counter[str](), self._backend.PREFETCHES
        for name, weight in self._multiplied.items():
            (rows, columns), form = weight.shape, self._form_of(weight, hard)
            choice = choices.get(Setting(projection_of(name), form), AUTO)
            if choice.pipeline == "full":
                in_line = max(in_line, 2 * rows * columns)
                continue
            size = self._backend.scratch_bytes(rows, columns, form, tokens, choice)
            if size and prefetches and layer_of(name) != name:
                in_slots[layer_of(name)] += size
            else:
                in_line = max(in_line, size)
        experts = Counter[str]()  # Such a backend transcodes a layer's experts all at once.
        for weight, layer in self._layer_of.items():
            if prefetches and weight.ndim == 3 and layer in hard:
                count, rows, columns = weight.shape
                rows = count * padded(rows, 256)
                experts[layer] += self._backend.scratch_bytes(
                    rows, columns, "huffman", tokens, AUTO
                )
        in_line = max([in_line, *experts.values()])
        return in_line + min(SLOTS, len(in_slots)) * max(in_slots.values(), default=0)

    def mixes(self) -> Iterator[tuple[str, ...]]:
        """Sets of hard layers, from the one that should be fastest to the one that is slowest."""
        layers = dict.fromkeys(self._layer_of.values())
        multiplied = {self._layer_of[weight] for weight in self._multiplied.values()}
        in_stacks = {layer_of(name) for name in self._paths if layer_of(name) != name}
        # A look-up decodes next to nothing, and a head cannot be decoded in the background.
        looked_up = tuple(layer for layer in layers if layer not in multiplied)
        stacked = [layer for layer in layers if layer in multiplied and layer in in_stacks]
        alone = [layer for layer in layers if layer in multiplied and layer not in in_stacks]
        yield ()
        for heads in range(len(alone) + 1):
            for count in range(len(stacked) + 1):
                yield (*looked_up, *_spread(stacked, count), *alone[:heads])


def _spread(layers: Sequence[str], count: int) -> list[str]:
    """Evenly, and as late as can be: each then has easy layers before it to decode under."""
    return [layers[(i + 1) * len(layers) // count - 1] for i in range(count)]
