"""Compresses the layers of a model in place, and turns them back."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from unweight.codec import palette
from unweight.codec.layout import Layout
from unweight.plans import check_resident, projection_of
from unweight.torch.lazy import LazyTensor
from unweight.torch.matrix import PackedMatrix
from unweight.torch.modules import Compressed, Embedding, Linear
from unweight.torch.stacks import hook_stacks

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)
# The layers that share one weight, by name.
Tied = dict[str, nn.Module]

# Rows are padded to 64 weights, so a narrow matrix grows. Up to this much is not worth a special
# case in a small model.
MOST_GROWTH_BYTES = 64 << 10


def compress_model(model: Model, resident: str = "palette", exact: bool = False) -> Model:
    """Compress every BF16 `nn.Linear` and `nn.Embedding` of `model` in place, and return it.

    Tied layers share one compressed matrix. A warning names the matrices that stay dense, and says
    why. The options are as in `Linear.from_linear`.
    """
    check_resident(resident)
    convert_layers(model, lambda weight, _: PackedMatrix.from_dense(weight, resident), exact)
    report_dense(model, type(model).__name__)
    return model


def decompress_model(model: Model) -> Model:
    """Turn every compressed layer of `model` back into a plain one in place, and return it."""
    dense: dict[PackedMatrix, nn.Parameter] = {}
    with torch.inference_mode(False):
        for module in [module for module in model.modules() if isinstance(module, Compressed)]:
            if module.packed not in dense:
                dense[module.packed] = nn.Parameter(module.packed())
            module._restore(dense[module.packed])
    hook_stacks(model)
    return model


def _owners(model: nn.Module) -> Iterator[tuple[Tensor, list[tuple[str, nn.Module, str]]]]:
    """Each parameter, with the path, module and name of everything that has it."""
    owners: defaultdict[Tensor, list[tuple[str, nn.Module, str]]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                owners[parameter].append((path, module, name))
    yield from owners.items()


def _obstacles(weight: Tensor, owners: list[tuple[str, nn.Module, str]]) -> list[str]:
    found = (obstacle(m, weight) if name == "weight" else _NO_LAYER for _, m, name in owners)
    return [reason for reason in found if reason]


def convertible_layers(model: nn.Module) -> list[Tied]:
    # While one owner needs the dense weight, a compressed one beside it would only add memory.
    return [
        {path: module for path, module, _ in owners}
        for weight, owners in _owners(model)
        if not _obstacles(weight, owners)
    ]


def convert_layers(
    model: nn.Module, pack: Callable[[Tensor, Tied], PackedMatrix], exact: bool
) -> None:
    # Only owners are held, so each dense weight is freed as soon as it has been packed.
    for tied in convertible_layers(model):
        packed = pack(next(iter(tied.values())).get_parameter("weight"), tied)
        for module in tied.values():
            install(module, packed, exact)
    hook_stacks(model)


def install(module: nn.Module, packed: PackedMatrix, exact: bool) -> None:
    if isinstance(module, nn.Linear):
        Linear._convert(module, packed).exact = exact
    else:
        Embedding._convert(module, packed)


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
    packed = sum(m.rows * m.columns for m in model.modules() if isinstance(m, PackedMatrix))
    if dense > least_share * (dense + packed):
        reasons = (
            f"{', '.join(list(some)[:3])}{' and more' * (len(some) > 3)} ({reason})"
            for reason, some in names.items()
        )
        share = f"{dense / (dense + packed):.1%} of the model" if packed else "the model"
        logger.warning(f"{subject}: {share} stays dense: {'; '.join(reasons)}")


_NO_LAYER = "not the weight of a Linear or an Embedding"


def obstacle(module: nn.Module, weight: Tensor) -> str | None:
    """Why `module` cannot keep that weight compressed, if it cannot."""
    if not isinstance(module, nn.Linear | nn.Embedding):
        return _NO_LAYER
    if weight.dtype != torch.bfloat16:
        return f"{str(weight.dtype).removeprefix('torch.')}, not BF16"
    if "forward" in vars(module) or not _reaches_stock_forward(type(module)):
        return "its layer has a forward of its own"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites it"
    if type(weight) is not nn.Parameter and not isinstance(weight, LazyTensor):
        return f"a {type(weight).__name__}"
    if weight.is_meta:
        return "on the meta device"
    layout = Layout.of("BF16", weight.shape)
    if weight.ndim != 2 or not (layout.rows and layout.columns):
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
