"""Runs one decoder layer of each kind both ways: on the engine, and through its own `forward`.

A block's output can be small beside the residual stream or the other block. So both ways run in
FP32, and the mixer and the MLP are each judged by what they add to the stream.
"""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicSlidingWindowLayer
from transformers.integrations import hub_kernels

from unweight.integrations.transformers.decoder.engine_step import Arguments, run_layers
from unweight.integrations.transformers.decoder.lending import CACHE_NAMES
from unweight.torch.engine import spec
from unweight.torch.engine.model import NativeModel, Positions
from unweight.torch.guard import probe
from unweight.torch.layers.experts import Experts

_BATCH = 2
# Each step's tokens: with no cache; a prompt; more after it, with a mask; and one at the end.
_STEPS = (2, 3, 2, 1)
_TOKENS = sum(_STEPS)
# Each token's size. Small ones show a norm's epsilon, and large ones the residual stream.
_SIZES = (1 / 16, 256, 1, 1 / 512, 256, 1 / 16, 1, 1 / 16)
_WINDOW = 4  # Short enough to slide.
_TRIALS = 3
_MLP_NAMES = ("mlp", "block_sparse_moe")


def disagreement(
    layers: nn.ModuleList,
    specs: Sequence[spec.LayerSpec],
    config: Any,
    arguments: Sequence[Arguments],
) -> str | None:
    """How the engine differs from the layers' own code, or None if it does not.

    `arguments` are a real call's, for each layer. Only their names and sizes are used.
    """
    kinds: defaultdict[Any, list[int]] = defaultdict(list)
    for index, layer in enumerate(layers):
        kinds[probe.kind_of(layer)].append(index)
    for indices in kinds.values():
        # A model's first and last layers have its most extreme weights.
        index = indices[len(indices) // 2]
        compare = partial(_compare, layers[index], index, specs[index], config, arguments[index])
        with _without_kernel_advice():
            fault = probe.run(compare)
        if fault:
            return f"layers.{index} fails the probe: its own forward {fault}"
    return None


@contextlib.contextmanager
def _without_kernel_advice() -> Iterator[None]:
    """Keeps transformers from urging faster kernels for code that only this probe runs."""
    logger, thread = logging.getLogger(hub_kernels.__name__), threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_another_thread)


def norm_agrees(module: nn.Module, norm: spec.RmsNorm) -> bool:
    """Whether the engine computes a decoder's final norm as the module's own code does."""

    def compare() -> str | None:
        x = _hidden(width := len(norm.weight), seed=0)
        actual = _run_stateless(spec.LayerSpec(_no_mixer(width), _no_mlp(width)), x, norm)
        return probe.complaint(probe.relative_error(actual, probe.twin(module, torch.float32)(x)))

    return probe.run(compare) is None


def _compare(
    layer: nn.Module, index: int, layer_spec: spec.LayerSpec, config: Any, given: Arguments
) -> str | None:
    """A fault is what shows in the same place with each of several inputs. Chance does not."""
    least: dict[str, Tensor] = {}
    for seed in range(_TRIALS):
        for part, errors in _Trial(index, layer_spec, config, given, seed).errors(layer):
            least[part] = errors.minimum(least.get(part, errors))
        faults = [(part, probe.complaint(errors)) for part, errors in least.items()]
        if not any(fault for _, fault in faults):
            return None
    return next(f"{fault} in {part}" for part, fault in faults if fault)


class _Trial:
    """One small input for one layer."""

    def __init__(
        self, index: int, layer_spec: spec.LayerSpec, config: Any, given: Arguments, seed: int
    ) -> None:
        self._index = index
        self._spec = layer_spec
        self._config = config
        self._given = given
        self._seed = seed
        self._x = _hidden(layer_spec.mixer.output.rows, seed)

    def errors(self, layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """The engine's relative errors, by the part of the layer that they are in."""
        x, layer_spec, width = self._x, self._spec, self._x.shape[-1]
        mixed, mlp_input, cache = self._run_own_mixer(layer, torch.float32)
        mixer = NativeModel([replace(layer_spec, mlp=_no_mlp(width), after_mlp=None)])
        actual, our_cache = self._run(lambda x, **given: run_layers(mixer, x, [given]), x)
        errors = _errors(actual, mixed, x)
        if probe.complaint(errors):  # Large scores make attention sensitive to any rounding.
            rounded = self._run_own_mixer(layer, torch.bfloat16)[0]
            # That of the residual stream itself, to eight bits, is not the mixer's.
            rounding = _errors(rounded, mixed, x) - _errors(mixed + x / 256, mixed, x)
            errors = errors.where(errors > 2 * rounding.max(), 0)
        is_attention = isinstance(layer_spec.mixer, spec.Attention)
        yield "attention" if is_attention else "Gated DeltaNet", errors

        states = zip(_states(our_cache), _states(cache), strict=True)
        yield "the cache", torch.stack([probe.relative_error(*pair) for pair in states])

        expected = self._run(_twin(layer, torch.float32), x)[0]
        mlp = replace(layer_spec, mixer=_no_mixer(width), after_mixer=None)
        errors = _errors(_run_stateless(mlp, mixed), expected, mixed)
        if isinstance(layer_spec.mlp, spec.MixtureOfExperts):
            errors = errors.where(~_is_near_tie(layer_spec.mlp, mlp_input), 0)
        yield "the MLP", errors

    def _run_own_mixer(self, layer: nn.Module, dtype: torch.dtype) -> tuple[Tensor, Tensor, Any]:
        """The layer's output if its MLP adds nothing, that MLP's input, and the layer's cache."""
        inputs = []

        def no_mlp(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            inputs.append(x)
            return torch.zeros_like(x)

        own = _twin(layer, dtype)
        vars(own).update(dict.fromkeys(own._modules.keys() & _MLP_NAMES, no_mlp))
        output, cache = self._run(own, self._x.to(dtype))
        return output, torch.cat(inputs, 1), cache

    def _run(self, layer: Callable[..., Tensor], x: Tensor) -> tuple[Tensor, Any]:
        """The outputs of all the steps, and what they leave in the layer's cache."""
        cache = DynamicCache(config=self._config)
        held = cache.layers[self._index]
        if type(held) is DynamicSlidingWindowLayer:
            held = DynamicSlidingWindowLayer(sliding_window=_WINDOW)
        cache.layers = [held] * len(cache.layers)  # The engine takes it for the first layer.
        # The tokens lie at the far end of the context, for whoever asks.
        start = max(0, self._config.max_position_embeddings - _TOKENS)
        cache.get_seq_length = lambda *args, **kwargs: start  # type: ignore[method-assign]
        outputs = []
        for step, part in enumerate(x.split(_STEPS, 1)):
            tokens = part.shape[1]
            positions = torch.arange(start, start + tokens, device="cpu")
            known = dict.fromkeys(CACHE_NAMES, cache if step else None) | {
                "use_cache": step > 0,
                "attention_mask": self._mask(step),
                "position_embeddings": self._rotation(step, x.dtype),
                "position_ids": positions.expand(_BATCH, tokens),
                "cache_position": positions,
            }
            given = {name: known[name] for name in self._given.keys() & known.keys()}
            outputs.append(layer(part.clone(), **given))
            start += tokens
        return torch.cat(outputs, 1), held

    def _mask(self, step: int) -> Tensor | None:
        """It hides one token of the first sequence, in the step where that mixer would get one."""
        tokens, cached = _STEPS[step], sum(_STEPS[1:step])
        is_attention = isinstance(self._spec.mixer, spec.Attention)
        if step != (2 if is_attention else 1):
            return None
        is_token = torch.ones((_BATCH, cached + tokens), dtype=torch.bool, device="cpu")
        is_token[0, 0] = False
        return (
            is_token[:, None, None].expand(-1, 1, tokens, -1).tril(cached) if cached else is_token
        )

    def _rotation(self, step: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Angles as at distant positions, where even the slowest frequency has turned."""
        size = self._given["position_embeddings"][0].shape[-1]
        halves = probe.noise(_BATCH, _STEPS[step], size // 2, seed=100 * self._seed + step + 1)
        angles = 2 * halves.repeat(1, 1, 2)
        return angles.cos().to(dtype), angles.sin().to(dtype)


def _twin(layer: nn.Module, dtype: torch.dtype) -> Any:
    # Experts have passed a probe of their own, and their own code would need them decoded.
    return probe.twin(layer, dtype, lambda module: isinstance(module, Experts))


def _hidden(width: int, seed: int) -> Tensor:
    sizes = torch.tensor(_SIZES, dtype=torch.float32, device="cpu")
    return probe.noise(_BATCH, _TOKENS, width, seed=100 * seed) * sizes[:, None]


def _errors(actual: Tensor, expected: Tensor, x: Tensor) -> Tensor:
    """Each token's error, as a share of what was added to `x`."""
    # FP32 cannot resolve less than the second term beside `x`.
    added = (expected - x).norm(dim=-1) + 1e-4 * x.norm(dim=-1)
    return probe.relative_error(actual, expected, added)


def _states(held: Any) -> list[Tensor]:
    """What a layer of a cache holds. The layers must be able to go on from the engine's."""
    if hasattr(held, "recurrent_states"):
        tensors = held.conv_states[0], held.recurrent_states[0]
        length = getattr(held, "cumulative_length_linear", 0)  # transformers 5.17 keeps no count.
    else:
        tensors, length = (held.keys, held.values), held.get_seq_length()
    return [torch.as_tensor(state, device="cpu").flatten() for state in (*tensors, length)]


def _is_near_tie(mixture: spec.MixtureOfExperts, x: Tensor) -> Tensor:
    """The tokens whose last expert could be another if `x` were rounded to BF16."""
    weight = torch.as_tensor(mixture.router.weight).float()
    logits = torch.nn.functional.pad(
        (x @ weight.T).sort(descending=True).values, (0, 1), value=-1e30
    )
    margin = logits[..., mixture.per_token - 1] - logits[..., mixture.per_token]
    return margin <= (x.square() @ weight.square().T).amax(-1).sqrt() / 64


def _run_stateless(layer: spec.LayerSpec, x: Tensor, norm: spec.RmsNorm | None = None) -> Tensor:
    return NativeModel([layer], norm).run(x, [Positions(None, None, None)], [0], [None])


def _zeros(rows: int, columns: int) -> spec.Linear:
    return spec.Linear(torch.zeros((rows, columns), dtype=torch.bfloat16, device="cpu"))


def _no_mixer(width: int) -> spec.Attention:
    return spec.Attention((_zeros(6, width),), _zeros(width, 2), 1, 1, 2, 1.0, is_rotary=False)


def _no_mlp(width: int) -> spec.Mlp:
    return spec.Mlp((_zeros(2, width),), _zeros(width, 1), "silu")
