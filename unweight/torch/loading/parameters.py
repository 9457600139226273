"""A model's parameters, who shares each, and whether it can stay compressed."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from unweight.codec import palette
from unweight.codec.layout import Layout
from unweight.torch.layers.embedding import Embedding
from unweight.torch.layers.experts import STACK_NAMES, Experts, has_experts_interface, parts_of
from unweight.torch.layers.linear import Linear
from unweight.torch.packed import PackedWeight
from unweight.torch.tables import adapter_modules
from unweight.torch.weight.frozen import mark_replaced
from unweight.torch.weight.lazy import LazyTensor
from unweight.torch.weight.parameter import compress, packed_of, why_turned_dense

# Rows are padded to 64 weights, so a narrow matrix grows. Up to this much is not worth a special
# case in a small model.
MAX_GROWTH_BYTES = 64 << 10


class Owner(NamedTuple):
    """One place in a model that holds a tensor."""

    path: str
    module: nn.Module
    attribute: str
    is_adapter: bool = False

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}".lstrip(".")


class ModelParameter(NamedTuple):
    """A parameter, known by its owners alone, so that its dense values can be freed."""

    owners: list[Owner]  # Tied layers are several.

    @property
    def name(self) -> str:
        return self.owners[0].name

    @property
    def path(self) -> str:
        return self.owners[0].path

    @property
    def shape(self) -> torch.Size:
        return self.tensor().shape

    @property
    def parts(self) -> int:
        return parts_of(self.owners[0].module, self.owners[0].attribute)

    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.owners[0].module, self.owners[0].attribute)
        return tensor

    def obstacle(self, values: Tensor | None = None) -> str | None:
        """Why it cannot be compressed, or None. `values` stand in for its own.

        While one owner needs the dense weight, a compressed one beside it would only add memory.
        """
        weight = self.tensor() if values is None else values
        return next(filter(None, (_obstacle(owner, weight) for owner in self.owners)), None)

    def why_dense(self) -> str:
        """What turned it dense, or else what keeps it so."""
        if isinstance(self.owners[0].module, Linear | Embedding | Experts):
            history = "it was replaced, or copied from one that had turned dense"
        else:
            history = "it was never compressed, or was decompressed"
        return why_turned_dense(self.tensor()) or self.obstacle() or history

    def install(self, packed: PackedWeight, exact: bool) -> None:
        parameter = compress(self.tensor(), packed, self.name)
        mark_replaced(self.tensor(), self.name)
        for _, module, attribute, _ in self.owners:
            module._parameters[attribute] = parameter  # type: ignore[assignment]
            if isinstance(module, nn.Embedding):
                Embedding.swap_in(module)
            elif isinstance(module, nn.Linear):
                Linear.swap_in(module).exact = exact
            else:
                Experts.swap_in(module).exact = exact


def parameters_of(model: nn.Module) -> list[ModelParameter]:
    adapters = adapter_modules(model)
    owners: defaultdict[Tensor, list[Owner]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                owners[parameter].append(Owner(path, module, name, module in adapters))
    return [ModelParameter(shared) for shared in owners.values()]


def compressible_parameters(model: nn.Module) -> list[ModelParameter]:
    """The parameters that are dense and need not be."""
    return [p for p in parameters_of(model) if not packed_of(p.tensor()) and not p.obstacle()]


def _obstacle(owner: Owner, weight: Tensor) -> str | None:
    _, module, name, is_adapter = owner
    if isinstance(module, parametrize.ParametrizationList) or parametrize.is_parametrized(module):
        return "its layer is parametrized"
    is_stack = has_experts_interface(module) and name in STACK_NAMES
    is_matrix = isinstance(module, nn.Linear | nn.Embedding) and name == "weight"
    if not (is_stack or is_matrix) or name not in module._parameters:
        return "not the weight of a Linear or an Embedding"
    if is_adapter:
        return "part of an adapter"
    if weight.dtype != torch.bfloat16:
        return f"{str(weight.dtype).removeprefix('torch.')}, not BF16"
    if "forward" in vars(module) or not (is_stack or _reaches_stock_forward(type(module))):
        return "its layer has a forward of its own"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites it"
    if type(weight) is not nn.Parameter and not isinstance(weight, LazyTensor):
        return f"a {type(weight).__name__}"
    if weight.is_meta:
        return "on the meta device"
    layout = Layout.of("BF16", weight.shape[-2:])
    if weight.ndim != 2 + is_stack or not (weight.numel() and layout.columns):
        return "empty, or its rows are too long"
    spans = layout.cut(weight.nbytes)
    min_bytes = sum(palette.size_range(s.stop - s.start, layout.columns)[0] for s in spans)
    return "so narrow that it would grow" if min_bytes > weight.nbytes + MAX_GROWTH_BYTES else None


def _reaches_stock_forward(kind: type) -> bool:
    """Whether a layer's class ends in torch's `forward`. Any other would decode on every call."""
    for base in kind.__mro__:
        if base in (Linear, Embedding, nn.Linear, nn.Embedding):
            return True
        forward = vars(base).get("forward")
        names = getattr(getattr(forward, "__code__", None), "co_names", ())
        if forward and not {"super", "forward"} <= set(names):
            return False
    return False
