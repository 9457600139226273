"""Compresses the layers of a model in place, and turns them back."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from unweight.codec import palette
from unweight.codec.layout import Layout
from unweight.plans import check_resident, projection_of
from unweight.torch.decoder import fuse_decoders
from unweight.torch.experts import STACK_NAMES, Experts, halves_of, has_experts_interface
from unweight.torch.lazy import LazyTensor
from unweight.torch.matrix import Packed
from unweight.torch.modules import Compressed, Embedding, Linear
from unweight.torch.packing import pack
from unweight.torch.stacks import hook_stacks
from unweight.torch.swiglu import fuse_swiglus

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

# Rows are padded to 64 weights, so a narrow matrix grows. Up to this much is not worth a special
# case in a small model.
MOST_GROWTH_BYTES = 64 << 10


class Weight(NamedTuple):
    """A parameter that can be compressed. It holds only its owners, and not the dense values."""

    name: str
    shape: tuple[int, ...]
    owners: dict[str, nn.Module]  # By path. Tied layers are several.

    @property
    def path(self) -> str:
        return next(iter(self.owners))

    @property
    def halves(self) -> int:
        return halves_of(self.owners[self.path], self.name)

    def tensor(self) -> Tensor:
        return self.owners[self.path].get_parameter(self.name)

    def install(self, packed: Packed, exact: bool) -> None:
        for module in self.owners.values():
            if isinstance(module, nn.Embedding):
                Embedding._convert(module, self.name, packed)
            else:
                kind = Linear if isinstance(module, nn.Linear) else Experts
                kind._convert(module, self.name, packed).exact = exact


def compress_model(model: Model, resident: str = "palette", exact: bool = False) -> Model:
    """Compress the BF16 Linear, Embedding and expert weights of `model` in place, and return it.

    Tied layers share one compressed matrix. A warning names the matrices that stay dense, and says
    why. The options are as in `Linear.from_linear`.
    """
    check_resident(resident)
    for weight in convertible_weights(model):  # Each is freed as soon as it has been packed.
        weight.install(
            pack(weight.tensor(), weight.tensor().device, resident, weight.halves), exact
        )
    connect_layers(model)
    report_dense(model, type(model).__name__)
    return model


def decompress_model(model: Model) -> Model:
    """Turn every compressed layer of `model` back into a plain one in place, and return it."""
    dense: dict[Packed, nn.Parameter] = {}
    with torch.inference_mode(False):
        for module in [module for module in model.modules() if isinstance(module, Compressed)]:
            weights = module.packed_weights()
            dense |= {p: nn.Parameter(p()) for p in weights.values() if p not in dense}
            module._restore({name: dense[packed] for name, packed in weights.items()})
    connect_layers(model)
    return model


def connect_layers(model: nn.Module) -> None:
    """Bring up to date what spans several layers: fused kernels and background decoding."""
    fuse_swiglus(model)
    fuse_decoders(model)
    hook_stacks(model)


def _owners(model: nn.Module) -> Iterator[tuple[Tensor, list[tuple[str, nn.Module, str]]]]:
    """Each parameter, with the path, module and name of everything that has it."""
    owners: defaultdict[Tensor, list[tuple[str, nn.Module, str]]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                owners[parameter].append((path, module, name))
    yield from owners.items()


def _obstacles(weight: Tensor, owners: list[tuple[str, nn.Module, str]]) -> list[str]:
    return [reason for _, module, name in owners if (reason := obstacle(module, name, weight))]


def convertible_weights(model: nn.Module) -> list[Weight]:
    # While one owner needs the dense weight, a compressed one beside it would only add memory.
    return [
        Weight(owners[0][2], tuple(weight.shape), {path: module for path, module, _ in owners})
        for weight, owners in _owners(model)
        if not _obstacles(weight, owners)
    ]


def report_dense(model: nn.Module, subject: str, least_share: float = 0) -> None:
    """Warn of the matrices that are still dense, if they are over that share of all weights."""
    names: defaultdict[str, dict[str, None]] = defaultdict(dict)
    dense = 0
    for weight, owners in _owners(model):
        if weight.ndim >= 2:
            path, _, name = owners[0]
            reason = next(iter(_obstacles(weight, owners)), "not in the bundle")
            names[reason][projection_of(f"{path}.{name}".lstrip("."))] = None
            dense += weight.numel()
    packed = sum(math.prod(m.shape) for m in model.modules() if isinstance(m, Packed))
    if dense > least_share * (dense + packed):
        reasons = (
            f"{', '.join(list(some)[:3])}{' and more' * (len(some) > 3)} ({reason})"
            for reason, some in names.items()
        )
        share = f"{dense / (dense + packed):.1%} of the model" if packed else "the model"
        logger.warning(f"{subject}: {share} stays dense: {'; '.join(reasons)}")


def obstacle(module: nn.Module, name: str, weight: Tensor) -> str | None:
    """Why `module` cannot keep that weight compressed, if it cannot."""
    is_stack = has_experts_interface(module) and name in STACK_NAMES
    if not is_stack and not (isinstance(module, nn.Linear | nn.Embedding) and name == "weight"):
        return "not the weight of a Linear or an Embedding"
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
    least_bytes = sum(palette.size_range(s.stop - s.start, layout.columns)[0] for s in spans)
    return (
        "so narrow that it would grow" if least_bytes > weight.nbytes + MOST_GROWTH_BYTES else None
    )


def _reaches_stock_forward(kind: type) -> bool:
    """A subclass that multiplies by its weight itself would be right, but decode on every call."""
    for base in kind.__mro__:
        if base in (Linear, Embedding, nn.Linear, nn.Embedding):
            return True
        forward = vars(base).get("forward")
        names = getattr(getattr(forward, "__code__", None), "co_names", ())
        if forward and not {"super", "forward"} <= set(names):
            return False
    return False
