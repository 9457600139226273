"""Patches vLLM's worker, so that it neither loses nor half replaces a model's packed weights."""

import fnmatch
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

from unweight.errors import UnweightError
from unweight.integrations.vllm.payloads import NO_RELOAD
from unweight.torch.weight.parameter import packed_of

logger = init_logger("vllm.unweight")


@functools.cache
def guard_packed_weights() -> None:
    """Refuse reloads of packed weights, and discard them in sleep only if they can come back."""
    stock_reload, stock_sleep = Worker.reload_weights, Worker.sleep

    @functools.wraps(stock_reload)
    def reload_weights(worker: Any, *args: Any, **kwargs: Any) -> None:
        # vLLM would write the dense tensors that come before the first packed one.
        if _packed_names(worker):
            raise UnweightError(NO_RELOAD)
        stock_reload(worker, *args, **kwargs)

    @functools.wraps(stock_sleep)
    def sleep(worker: Any, level: int = 1) -> None:
        if level == 2 and not _may_discard(worker):
            logger.warning_once("Unweight sleeps at level 1, as level 2 would lose its weights")
            level = 1
        stock_sleep(worker, level)

    Worker.reload_weights, Worker.sleep = reload_weights, sleep
    if hasattr(Worker, "_discardable_parameters"):  # vLLM 0.32 discards all weights' memory.
        Worker._discardable_parameters = _with_payloads(Worker._discardable_parameters)


def _with_payloads(stock: Callable[[Any, nn.Module], set[Any]]) -> Callable[..., set[Any]]:
    """Adds payloads to the addresses that level 2 discards. It copies all others to the host."""

    @functools.wraps(stock)
    def discardable(worker: Any, model: nn.Module) -> set[Any]:
        addresses = stock(worker, model)
        for weight in model.parameters():
            if (packed := packed_of(weight)) and weight.untyped_storage().data_ptr() in addresses:
                addresses.update(payload.data_ptr() for payload in packed.payloads)
        return addresses

    return discardable


def _packed_names(worker: Any) -> list[str]:
    return [name for name, weight in worker.get_model().named_parameters() if packed_of(weight)]


def _may_discard(worker: Any) -> bool:
    """Whether the weights can come back. vLLM 0.32 restores preserved ones by a plain copy."""
    names, preserved = _packed_names(worker), worker.model_config.sleep_preserve_parameter_names
    is_preserved = any(fnmatch.filter(names, pattern) for pattern in preserved)
    return not names or bool(worker.weight_transfer_engine and not is_preserved)
