"""Packs each weight of a vLLM model as soon as vLLM has merged and sharded it."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import is_forward_context_available
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload
from vllm.model_executor.model_loader.reload.meta import to_meta_tensor
from vllm.model_executor.model_loader.weight_tying import maybe_retie_word_embeddings

from unweight.codec.layout import reserve
from unweight.errors import UnweightError
from unweight.integrations.vllm import operators, probe
from unweight.integrations.vllm.ledger import Account, Call, Ledger, Weights, Writes
from unweight.integrations.vllm.methods import ExpertsMethod, MatrixMethod
from unweight.torch import backends, internals
from unweight.torch.packed import PackedWeight
from unweight.torch.weight.parameter import CompressedParameter, compress, packed_of
from unweight.torch.weight.store import Store

logger = init_logger("vllm.unweight")  # vLLM prints only the loggers under its own name.

_NO_RELOAD = (
    "--quantization unweight cannot replace the weights of a running model this way; "
    "use the weight-transfer backend unweight"
)


def pack_as_it_loads(model: Any, vllm_config: Any) -> None:
    """Makes the `load_weights` of a model that has just been built pack it, and work only once."""
    model_config, load_weights = vllm_config.model_config, model.load_weights
    device = torch.empty(0, device=vllm_config.device_config.device).device
    backends.backend_for(device).hardware(device)  # A GPU's self-check ends before any capture.

    def load(weights: Weights) -> Any:
        model.load_weights = refuse
        waiting: dict[int, tuple[str, int]] = {}  # Each weight's name and parts, by its id.
        for path, layer in model.named_modules():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, ExpertsMethod):
                probe.check_experts(layer, path, device)
            if isinstance(method, MatrixMethod | ExpertsMethod):
                operators.give_handle(layer, device)
                for name, parts in method.PARTS.items():
                    waiting[id(getattr(layer, name))] = f"{path}.{name}", parts

        def open_account(parameter: Tensor) -> Account:
            if id(parameter) in waiting:
                return _PackingAccount(parameter, device, *waiting[id(parameter)])
            return Account(parameter)

        loaded = Ledger(model, model_config.model, open_account).load(load_weights, weights)
        # vLLM computes a head of another type from its dense weight.
        if model_config.head_dtype == model_config.dtype:
            maybe_retie_word_embeddings(model, model_config)
            _pack_embeddings(model, device)
        _finish(model, model_config.model)
        return loaded

    def refuse(weights: Weights) -> None:
        finalize_layerwise_reload(model, model_config)  # It puts back what a reload has taken out.
        raise UnweightError(_NO_RELOAD)

    model.load_weights = load


class _PackingAccount(Account):
    """Of a weight on the meta device. Its shards gather on the host, where it is packed."""

    def __init__(self, parameter: Tensor, device: torch.device, name: str, parts: int) -> None:
        super().__init__(parameter)
        self._device, self._name, self._weight_parts = device, name, parts
        self._form = to_meta_tensor(parameter)  # Packing changes the parameter's class.
        self._dense: Tensor | None = None

    def enter(self, call: Call) -> Any:
        if self._dense is None:
            self._dense = _host_twin(self._form)
            if not self.parameter.is_meta:  # A checkpoint may hold a shard twice.
                self._dense.copy_(self.parameter)
        with Writes(self._dense, self):
            result = call(self._dense)
        if self.is_whole:
            dense, self._dense = self._dense.as_subclass(Tensor), None
            _pack_in_place(self.parameter, dense, self._device, self._name, self._weight_parts)
        return result


def _host_twin(form: Tensor) -> Tensor:
    """Dense zeros, with the shape, class and attributes that vLLM's weight loaders go by."""
    # Not from the heap: on a CPU, what that keeps is lost to the KV cache.
    memory = torch.from_numpy(reserve(2 * form.numel()))
    dense = memory.view(torch.bfloat16).view(form.shape).detach()
    dense.__class__, dense.__dict__ = type(form), vars(form).copy()
    return dense


def _pack(dense: Tensor, device: torch.device, parts: int) -> PackedWeight:
    return backends.place(backends.cpu.pack(dense.cpu(), parts), device, "palette")


def pack_again(weight: Any, form: Tensor, calls: list[Call]) -> None:
    """Give a weight that was packed the values that `calls` load into a tensor like `form`."""
    dense = _host_twin(form)
    for call in calls:
        call(dense)
    if packed := packed_of(weight):
        Store.replace(weight.store, _pack(dense.as_subclass(Tensor), packed.device, packed.parts))
    else:  # It has turned dense since.
        weight.copy_(dense.as_subclass(Tensor))


def _pack_in_place(
    parameter: Tensor, dense: Tensor, device: torch.device, name: str, parts: int = 1
) -> None:
    """Turns the very object into a compressed one, so that ties and vLLM's tables still hold it."""
    new: Any = compress(parameter, _pack(dense, device, parts), name)
    new.weight_loader = getattr(parameter, "weight_loader", None)  # It may be a property.
    internals.swap(parameter, new)


def _pack_embeddings(model: nn.Module, device: torch.device) -> None:
    """Embeddings and heads come last: many models give them no quantization, and some tie them."""
    for path, layer in model.named_modules():
        if (
            isinstance(layer, VocabParallelEmbedding)
            and type(layer.quant_method) is UnquantizedEmbeddingMethod
            and layer.weight.dtype is torch.bfloat16
            and layer.weight.device == device
        ):
            if not packed_of(layer.weight):
                _pack_in_place(layer.weight, layer.weight.data, device, f"{path}.weight")
            layer.quant_method = MatrixMethod(layer.weight.shape)
            layer.use_fused_embedding = False  # That kernel reads a dense table.
            operators.give_handle(layer, device)


class _FixedStore(Store):
    """A store whose payloads stay where they are, since CUDA graphs hold their addresses."""

    def replace(self, packed: PackedWeight) -> None:
        raise UnweightError(_NO_RELOAD)

    def read(self) -> Tensor:
        """The dense values. A weight that a step asks for turns dense, or each would decode it."""
        packed = self.packed
        if packed and is_forward_context_available() and not _is_capturing(packed.device):
            # A graph that was captured before may still read a GPU's payloads.
            self._retired = None if packed.device.type == "cpu" else packed
            with torch.inference_mode(False):
                self.values = super().read()
            self.report("the model's own code reads it in each step")
        return super().read()


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _finish(model: nn.Module, source: str) -> None:
    """Fixes the payloads in place, and logs what they take."""
    if not any(map(packed_of, model.parameters())):
        raise UnweightError(
            f"{source}: has no weight that --quantization unweight can pack; leave the flag out"
        )
    size = dense_size = 0
    for weight in model.parameters():
        packed, dense_bytes = packed_of(weight), weight.numel() * weight.element_size()
        if packed and isinstance(weight, CompressedParameter):
            weight.store = _FixedStore(packed, weight.dtype, weight.store.name)
        size += packed.nbytes if packed else dense_bytes
        dense_size += dense_bytes
    logger.info(
        f"Unweight holds this rank's weights in {size / 2**30:.2f} GiB, "
        f"{size / dense_size:.1%} of their dense size"
    )
