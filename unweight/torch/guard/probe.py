"""The parts of a probe, which runs a fast path and a module's own code on one small input.

A fast path is trusted only once the two have agreed. The guard sees what a user changes, and the
probe sees what a new release of a library changes.
"""

import functools
import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from unweight.errors import UnweightError
from unweight.torch.guard.plain import plain_class
from unweight.torch.internals import without_modes
from unweight.torch.weight.parameter import CompressedParameter, packed_of

logger = logging.getLogger(__name__)

# Of a block's output. Rounding to BF16 moves it by under 1%, and a change of 5% must be caught.
TOLERANCE = 0.02

_SCALARS = (bool, int, float, str, type(None))
_by_kind: dict[Hashable, str | None] = {}
_refused: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Gaussian values in BF16 on the CPU. They leave torch's random state alone."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").bfloat16()


def twin(
    module: nn.Module,
    dtype: torch.dtype | None = None,
    is_shared: Callable[[nn.Module], bool] = lambda module: False,
) -> Any:
    """A copy of `module` that runs its own code on the same weights, with no hook and no fusion.

    With `dtype` it computes in that type. The children that `is_shared` picks are not copied.
    """

    def cast(tensor: Any) -> Any:
        if tensor is None or dtype is None or not tensor.is_floating_point():
            return tensor
        packed = packed_of(tensor)
        return CompressedParameter.of(packed, dtype=dtype) if packed else tensor.detach().to(dtype)

    is_compressed = any(map(packed_of, module.parameters(recurse=False)))
    copy = object.__new__(type(module) if is_compressed else plain_class(module))
    vars(copy).update(
        vars(module),
        _modules={
            name: child if child is None or is_shared(child) else twin(child, dtype, is_shared)
            for name, child in module._modules.items()
        },
        _parameters={name: cast(tensor) for name, tensor in module._parameters.items()},
        _buffers={name: cast(tensor) for name, tensor in module._buffers.items()},
        _forward_hooks=OrderedDict(),
        _forward_pre_hooks=OrderedDict(),
        _compiled_call_impl=None,
    )
    return copy


def settings_of(holder: Any) -> tuple[tuple[str, Any], ...]:
    """The plain attributes of a module or a config, but for its layer's number."""
    items = getattr(holder, "__dict__", {}).items()
    return tuple(item for item in items if type(item[1]) in _SCALARS and item[0] != "layer_idx")


def kind_of(module: nn.Module) -> tuple[Any, ...]:
    """A key that is the same for modules that differ only in their weights and layers' numbers."""
    return tuple((plain_class(each), settings_of(each)) for each in module.modules())


def _distance(actual: Tensor, expected: Tensor) -> Tensor:
    """The norms of their difference along the last axis, or zero where both overflow."""
    distances: Tensor = (actual.float() - expected.float()).norm(dim=-1)
    distances = distances.nan_to_num(torch.inf, torch.inf)
    return distances.where(actual.isfinite().all(-1) | expected.isfinite().all(-1), 0)


def relative_error(actual: Tensor, expected: Tensor, size: Tensor | None = None) -> Tensor:
    """Each vector's distance from the expected one, as a share of `size`, or else of its norm."""
    if actual.shape != expected.shape:
        raise ValueError(f"the shape {tuple(expected.shape)} is not {tuple(actual.shape)}")
    distances = _distance(actual, expected)
    size = expected.float().norm(dim=-1) if size is None else size
    return (distances / size).nan_to_num(torch.inf, torch.inf).where(distances > 0, 0)


def complaint(errors: Tensor) -> str | None:
    """Words for the worst of these relative errors, or None if all are within the tolerance."""
    worst = float(errors.max())
    return f"differs by {worst:.0%}" if worst > TOLERANCE else None


def run(probe: Callable[[], str | None]) -> str | None:
    """What `probe` complains of, or None if the two ways agree. To raise is to disagree."""
    try:
        with torch.no_grad(), without_modes():
            return probe()
    except (UnweightError, MemoryError, torch.OutOfMemoryError):
        raise  # A damaged file or a full device says nothing of the code.
    except Exception as error:  # It is another library's code, on an input that we made up.
        cause = str(error).strip().partition("\n")[0]
        return f"raises {type(error).__name__} ({cause})"


def passes(module: nn.Module, kind: Hashable, probe: Callable[[], str | None]) -> bool:
    """Whether the fused form of `module` may run. Only the first of each `kind` is probed."""
    if kind not in _by_kind:
        _by_kind[kind] = run(probe)
    if (fault := _by_kind[kind]) is None:
        _refused.pop(module, None)
        return True
    name = type(module).__name__
    _refused[module] = reason = f"{name} is not fused: in a probe, its own forward {fault}"
    warn_once(reason)
    return False


def refusals(model: nn.Module) -> Iterator[str]:
    """The distinct reasons for which modules of `model` failed `passes`."""
    return iter(dict.fromkeys(filter(None, map(_refused.get, model.modules()))))


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
