"""Chooses the hard layers that bring a model within a memory budget."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import nn

from unweight.codec.layout import padded
from unweight.cuda.background import SLOTS
from unweight.plans import AUTO, RESIDENT_FORMS, Choice, Knob, layer_of, projection_of
from unweight.torch import backends
from unweight.torch.matrix import Packed
from unweight.torch.modules import Linear
from unweight.torch.planning import compressed_layers


class Footprint:
    """What a model would hold on `device`, for any mix of layers and any choices.

    That is its parameters and buffers, and scratch for weights in another form. Activations and the
    cache are not counted. Each matrix is really packed in each form, one at a time.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._backend = backends.backend_for(device)
        self._layers = compressed_layers(model)
        # A matrix that several layers share goes by the name of the first.
        self.layer_of = {
            m: layer_of(name.rpartition(".")[0])
            for name, m in model.named_modules()
            if isinstance(m, Packed)
        }
        self._sizes = {
            (packed, form): sum(payload.nbytes for payload in packed.repacked(self._backend, form))
            for packed in self.layer_of
            for form in RESIDENT_FORMS
        }
        held = sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers()))
        self._other_bytes = held - sum(
            t.nbytes for packed in self.layer_of for t in packed.payloads
        )

    def form_of(self, packed: Packed, hard: Collection[str]) -> str:
        return "huffman" if self.layer_of[packed] in hard else "palette"

    def weight_bytes(self, hard: Collection[str]) -> int:
        return self._other_bytes + sum(self._sizes[p, self.form_of(p, hard)] for p in self.layer_of)

    def scratch_bytes(
        self, hard: Collection[str], tokens: int, choices: Mapping[Knob, Choice]
    ) -> int:
        in_line, in_slots = 0, dict[str, int]()
        for name, layer in self._layers.items():
            if not isinstance(layer, Linear):
                continue
            packed, form = layer.packed, self.form_of(layer.packed, hard)
            choice = choices.get(Knob(projection_of(name), form), AUTO)
            if choice.pipeline == "full":
                in_line = max(in_line, 2 * packed.rows * packed.columns)
                continue
            size = self._backend.scratch_bytes(packed.rows, packed.columns, form, tokens, choice)
            if size and self._backend is not backends.cpu and layer_of(name) != name:
                in_slots[layer_of(name)] = in_slots.get(layer_of(name), 0) + size
            else:
                in_line = max(in_line, size)
        if self._backend is not backends.cpu:  # A GPU transcodes a layer's experts all at once.
            stacks = [
                p for p in self.layer_of if len(p.shape) == 3 and self.form_of(p, hard) == "huffman"
            ]
            for name in {self.layer_of[p] for p in stacks}:
                shapes = [
                    (p.shape[0] * padded(p.rows, 256), p.columns)
                    for p in stacks
                    if self.layer_of[p] == name
                ]
                in_line = max(
                    in_line,
                    sum(self._backend.scratch_bytes(*s, "huffman", tokens, AUTO) for s in shapes),
                )
        return in_line + min(SLOTS, len(in_slots)) * max(in_slots.values(), default=0)

    def mixes(self) -> Iterator[tuple[str, ...]]:
        """Sets of hard layers, from the one that should be fastest to the one that is slowest."""
        layers = dict.fromkeys(self.layer_of.values())
        multiplied = {
            self.layer_of[m.packed] for m in self._layers.values() if isinstance(m, Linear)
        }
        in_stacks = {layer_of(name) for name in self._layers if layer_of(name) != name}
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
