"""Replays a model's decode step as a CUDA graph, for as long as the model is as it was captured.

The root of a graph is a whole causal model in our own token loop. Under transformers' `generate`,
which must find the model's class unchanged, it is the decoder, and the head is one more launch.
"""

import itertools
import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from unweight.integrations.transformers.decoder import lending, static_cache
from unweight.integrations.transformers.decoder.attachments import CAPTURED_OUTPUTS, attachment
from unweight.integrations.transformers.decoder.graph_step import GraphStep
from unweight.integrations.transformers.decoder.lending import CACHE_NAMES
from unweight.integrations.transformers.decoder.static_cache import LayerShape
from unweight.integrations.transformers.families import is_known_decoder
from unweight.torch.explain import record
from unweight.torch.fusion import cuda_graph
from unweight.torch.fusion.cuda_graph import Uncapturable
from unweight.torch.guard.calls import call_obstacle
from unweight.torch.guard.patches import patch_obstacle
from unweight.torch.guard.plain import plain_class
from unweight.torch.guard.snapshot import Recognised, Snapshot

logger = logging.getLogger(__name__)

# Attention reads a static cache to its end, so it starts small and doubles when it is full.
MIN_CAPACITY = 256
MAX_GRAPHS = 8  # For each model. The one that was used longest ago goes first.
MEMORY_SHARE = 1 / 4  # Of what other tensors leave free, for all of a model's static caches.

_INPUTS = frozenset(("input_ids", "position_ids", "attention_mask", *CACHE_NAMES))
_INTEGERS = (torch.int64, torch.int32)
_FIXED_ROPES = frozenset(("default", "linear", "llama3", "proportional", "yarn"))


class _Steps:
    """The graphs of one unchanged model, by the shapes and the capacity of their caches."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._steps: dict[object, GraphStep] = {}  # The latest used is last.
        self._failures: dict[object, str] = {}

    def step_for(
        self, root: nn.Module, cache_name: str, shapes: tuple[LayerShape, ...], tokens: int
    ) -> GraphStep:
        capacity = max(MIN_CAPACITY, 1 << (tokens - 1).bit_length())
        key = shapes, capacity
        if (step := self._steps.pop(key, None)) is None:
            if key in self._failures:
                raise Uncapturable(self._failures[key])
            self._make_space(capacity * sum(shape.token_bytes for shape in shapes))
            try:
                with torch.inference_mode(False), torch.no_grad():
                    step = GraphStep(root, cache_name, shapes, capacity)
            except Exception as error:  # If it is not the capture's fault, eager raises it again.
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                if not isinstance(error, Uncapturable):
                    reason = f"the capture failed ({reason})"
                self._failures[key] = reason
                raise Uncapturable(reason) from None
        self._steps[key] = step
        return step

    def _make_space(self, size: int) -> None:
        def held() -> int:
            return sum(step.kv.nbytes for step in self._steps.values())

        budget = MEMORY_SHARE * (cuda_graph.spare_bytes(self.device) + held())
        if size > budget:
            raise Uncapturable("a static cache of this size would take too much of the free memory")
        while len(self._steps) >= MAX_GRAPHS or held() + size > budget:
            del self._steps[next(iter(self._steps))]


def _module_obstacle(root: nn.Module) -> str | None:
    """What is on or in a module of `root` that a replay would skip, or get wrong."""
    for path, module in root.named_modules():
        path, kind, state = path or type(root).__name__, plain_class(module), vars(module)
        if state.get("exact"):
            return "exact is set"
        if reason := attachment(path, module):
            return reason
        if not kind.__module__.startswith(("transformers.", "torch.nn.modules.")):
            return f"{path} is a {kind.__module__}.{kind.__name__}"
        if state.get("_compiled_call_impl"):
            return f"{path} is compiled"
        if module.training:
            return f"{path} is in training mode"
        ropes = state.get("rope_type", "default")  # Or one for each kind of layer.
        if not _FIXED_ROPES.issuperset(ropes.values() if isinstance(ropes, dict) else [ropes]):
            return f"{path} may choose its frequencies on the host"
    return None


def _recognise(root: Any, snapshot: Snapshot) -> _Steps | str:
    """A place for the graphs of `root`, or the reason that it can have none."""
    if reason := _module_obstacle(root) or patch_obstacle(snapshot.classes, snapshot.settings):
        return reason
    if (attention := root.config._attn_implementation) != "sdpa":
        return f"the attention is {attention}"
    devices = {tensor.device for tensor in itertools.chain(root.parameters(), root.buffers())}
    return _Steps(*devices) if len(devices) == 1 else "the model lies on several devices"


_recognised = Recognised(_recognise)
_refused: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_logged: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def _steps_of(root: nn.Module) -> _Steps:
    # What is refused often changes its module on each call, which would cost a new snapshot.
    steps = (root in _refused and _module_obstacle(root)) or _recognised(root)
    if isinstance(steps, str):
        _refused.add(root)
        raise Uncapturable(steps)
    _refused.discard(root)
    return steps


def _check_options(config: Any, inputs: dict[str, Any]) -> None:
    wanted = {"use_cache": True, "return_dict": True, **dict.fromkeys(CAPTURED_OUTPUTS, False)}
    for name, value in wanted.items():
        given = inputs.get(name)
        if bool(getattr(config, name, value) if given is None else given) is not value:
            raise Uncapturable(f"{name} is {'off' if value else 'set'}")
    for name in inputs.keys() - _INPUTS - wanted.keys():
        if inputs[name] is not None and (name != "logits_to_keep" or type(inputs[name]) is not int):
            raise Uncapturable(f"the model is given {name}")


def _is_plain(tensor: Any, device: torch.device, *shapes: tuple[int, int]) -> bool:
    return type(tensor) is Tensor and tensor.device == device and tensor.shape in shapes


def replay_step(root: Any, inputs: dict[str, Any]) -> Any:
    """The output of `root(**inputs)` from a graph, for one token after cached ones.

    `root` is a decoder of a known family, or the causal model around one. It raises `Uncapturable`
    if the call must run eagerly, and the cache is then as it was.
    """
    ids, positions, mask = map(inputs.get, ("input_ids", "position_ids", "attention_mask"))
    (cache_name, *others) = [name for name in CACHE_NAMES if inputs.get(name) is not None]
    if others or not isinstance(ids, Tensor):
        raise Uncapturable("the model is given no input_ids, or two caches")
    if torch.is_grad_enabled():
        raise Uncapturable("autograd is recording")
    if reason := call_obstacle(ids):
        raise Uncapturable(reason)
    _check_options(root.config, inputs)
    with lending.lock:
        steps = _steps_of(root)
        shapes, length = static_cache.describe(inputs[cache_name])
        batch, device = shapes[0].batch, steps.device
        if not (
            (_is_plain(ids, device, (batch, 1)) and ids.dtype in _INTEGERS)
            and (positions is None or _is_plain(positions, device, (batch, 1), (1, 1)))
            and (positions is None or positions.dtype in _INTEGERS)
            and (mask is None or _is_plain(mask, device, (batch, length + 1)))
            and shapes[0].device == device
        ):
            raise Uncapturable("the ids, positions or mask are not plain ones that fit the cache")
        # All who share a static cache then queue their work in one order.
        if not cuda_graph.is_on_default_stream(device):
            raise Uncapturable("the current stream is not the default one")
        step = steps.step_for(root, cache_name, shapes, length + 1)
        output = step.replay(inputs[cache_name], ids, positions, mask)
    record(root, "graph")
    return output


def _is_decode_step(inputs: dict[str, Any]) -> bool:
    ids = inputs.get("input_ids")
    tokens = inputs.get("inputs_embeds") if ids is None else ids
    caches = (inputs.get(name) for name in CACHE_NAMES)
    # Other kinds of cache may count their tokens on the GPU, and are refused later.
    return getattr(tokens, "shape", ())[1:2] == (1,) and any(
        cache is not None and (type(cache) is not DynamicCache or _has_tokens(cache))
        for cache in caches
    )


def _has_tokens(cache: Any) -> bool:
    return bool(cache.layers and cache.get_seq_length())


def is_on_gpu(decoder: nn.Module) -> bool:
    embedding = getattr(decoder._modules.get("embed_tokens"), "_parameters", {}).get("weight")
    return embedding is not None and cuda_graph.is_gpu(embedding.device)


def run_decoder(decoder: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A call of a decoder on a GPU: a replay if it can be, and else `forward`, with a reason."""
    inputs = dict(zip(("input_ids",), args, strict=False), **kwargs)
    reason = "only a step of one token after cached ones is replayed"
    if len(inputs) == len(args) + len(kwargs) and _is_decode_step(inputs):
        try:
            return replay_step(decoder, inputs)
        except Uncapturable as uncapturable:
            reason = str(uncapturable)
        if reason not in (logged := _logged.setdefault(decoder, set())):
            logged.add(reason)
            logger.warning(f"{type(decoder).__name__}: decodes without CUDA graphs, as {reason}")
    record(decoder, "layers", reason)
    return forward(*args, **kwargs)


def run_model(model: nn.Module, inputs: dict[str, Any]) -> Any:
    """`model(**inputs)`, with a decode step on a GPU replayed as one graph, head and all."""
    decoder = model._modules.get("model")
    if decoder and is_known_decoder(decoder) and is_on_gpu(decoder) and _is_decode_step(inputs):
        try:
            return replay_step(model, inputs)
        except Uncapturable:
            pass  # The decoder tries by itself, and gives its reason.
    return model(**inputs)
