"""Packs each weight of a vLLM model as soon as vLLM has merged and sharded it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload.meta import to_meta_tensor
from vllm.model_executor.model_loader.weight_tying import maybe_retie_word_embeddings

from unweight.codec.layout import reserve
from unweight.errors import UnweightError
from unweight.integrations.vllm import operators, payloads, probe, worker
from unweight.integrations.vllm.ledger import Account, Call, Ledger, Weights, Writes
from unweight.integrations.vllm.methods import ExpertsMethod, MatrixMethod
from unweight.torch import backends, internals
from unweight.torch.weight.parameter import CompressedParameter, compress, packed_of

logger = init_logger("vllm.unweight")  # vLLM prints only the loggers under its own name.

# Packs dense values into a parameter, given its name and the parts of each of its experts.
Packer = Callable[[Tensor, Tensor, str, int], None]


def pack_as_it_loads(model: Any, vllm_config: Any) -> None:
    """Makes the `load_weights` of a model that has just been built pack it, and work only once."""
    model_config, load_weights = vllm_config.model_config, model.load_weights
    device = torch.empty(0, device=vllm_config.device_config.device).device
    backends.backend_for(device).hardware(device)  # A GPU's self-check ends before any capture.
    worker.guard_packed_weights()

    def pack(parameter: Tensor, dense: Tensor, name: str, parts: int) -> None:
        """Turns the very object into a compressed one, so that ties and vLLM's tables hold it."""
        packed = payloads.pack(dense, device, parts, bool(vllm_config.weight_transfer_config))
        new: Any = compress(parameter, packed, name)
        new.weight_loader = getattr(parameter, "weight_loader", None)  # It may be a property.
        internals.swap(parameter, new)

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
                return _PackingAccount(parameter, pack, *waiting[id(parameter)])
            return Account(parameter)

        loaded = Ledger(model, model_config.model, open_account).load(load_weights, weights)
        # vLLM computes a head of another type from its dense weight.
        if model_config.head_dtype == model_config.dtype:
            maybe_retie_word_embeddings(model, model_config)
            _pack_embeddings(model, device, pack)
        _finish(model, model_config.model)
        return loaded

    def refuse(weights: Weights) -> None:
        raise UnweightError(payloads.NO_RELOAD)

    model.load_weights = load


class _PackingAccount(Account):
    """Of a weight on the meta device. Its shards gather on the host, where it is packed."""

    def __init__(self, parameter: Tensor, pack: Packer, name: str, parts: int) -> None:
        super().__init__(parameter)
        self._pack, self._name, self._weight_parts = pack, name, parts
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
            self._pack(self.parameter, dense, self._name, self._weight_parts)
        return result


def _host_twin(form: Tensor) -> Tensor:
    """Dense zeros, with the shape, class and attributes that vLLM's weight loaders go by."""
    # Not from the heap: on a CPU, what that keeps is lost to the KV cache.
    memory = torch.from_numpy(reserve(2 * form.numel()))
    dense = memory.view(torch.bfloat16).view(form.shape).detach()
    dense.__class__, dense.__dict__ = type(form), vars(form).copy()
    return dense


def pack_again(weight: Any, form: Tensor, calls: list[Call]) -> None:
    """Give a weight that was packed the values that `calls` load into a tensor like `form`."""
    dense = _host_twin(form)
    for call in calls:
        call(dense)
    if packed_of(weight):
        weight.store.refill(dense.as_subclass(Tensor))
    else:  # It has turned dense since.
        weight.copy_(dense.as_subclass(Tensor))


def _pack_embeddings(model: nn.Module, device: torch.device, pack: Packer) -> None:
    """Embeddings and heads come last: many models give them no quantization, and some tie them."""
    for path, layer in model.named_modules():
        if (
            isinstance(layer, VocabParallelEmbedding)
            and type(layer.quant_method) is UnquantizedEmbeddingMethod
            and layer.weight.dtype is torch.bfloat16
            and layer.weight.device == device
        ):
            if not packed_of(layer.weight):
                pack(layer.weight, layer.weight.data, f"{path}.weight", 1)
            layer.quant_method = MatrixMethod(layer.weight.shape)
            layer.use_fused_embedding = False  # That kernel reads a dense table.
            operators.give_handle(layer, device)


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
            weight.store = payloads.FixedStore(packed, weight.dtype, weight.store.name)
            size += sum(payload.untyped_storage().nbytes() for payload in packed.payloads)
        else:
            size += dense_bytes
        dense_size += dense_bytes
    logger.info(
        f"Unweight holds this rank's weights in {size / 2**30:.2f} GiB, "
        f"{size / dense_size:.1%} of their dense size"
    )
