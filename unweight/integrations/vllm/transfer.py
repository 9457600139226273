"""The weight-transfer backend `unweight`: an update names a step that a `WeightSender` wrote."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.v1.worker.gpu_worker import Worker

from unweight.errors import UnweightError
from unweight.files.urls import without_secrets
from unweight.integrations.vllm import update
from unweight.integrations.vllm.rehearsal import rehearse
from unweight.sync.replica import Replica, Version

_KNOWN_QUANTIZATIONS = (None, "unweight")


@dataclass
class StepInfo(WeightTransferUpdateInfo):
    path: str


class PartialUpdate(RuntimeError):
    """An update that failed after writing began. It is no refusal, and so no `UnweightError`."""

    @classmethod
    def of(cls, path: str, cause: str) -> "PartialUpdate":
        return cls(
            f"{path}: failed after writing began ({cause}); the engine holds a mix of old and new "
            "weights, so its answers are wrong until an update succeeds"
        )


class StepTransfer(WeightTransferEngine):
    """Keeps a copy of the weights on the host. It checks all of an update, then applies it."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = StepInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if (quantization := self.model_config.quantization) not in _KNOWN_QUANTIZATIONS:
            raise _cannot_update(f"--quantization {quantization}")
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            if obstacle := update.obstacle(self.model, self.model_config.dtype):
                raise _cannot_update(obstacle)
        # Freezing makes constants of the weights, and on a CPU vLLM freezes in order to autotune.
        inductor = self.vllm_config.compilation_config.inductor_compile_config
        if inductor.get("freezing") or (self.device.type == "cpu" and inductor.get("max_autotune")):
            raise _cannot_update("weights that the compiler has frozen")
        if _groups():
            _report_from_last_rank()
        self._replica = Replica()
        self._applied: dict[str, Version] = {}  # What the model holds.

    def init_transfer_engine(self, init_info: Any) -> None:
        """There is no connection to make."""

    def start_weight_update(self) -> None:
        """Nothing is touched before an update has passed its checks."""

    def finish_weight_update(self) -> None:
        """An update is complete when `update_weights` returns."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """As vLLM's, which would also wait for an accelerator that a CPU engine lacks."""
        with _on_every_rank(UnweightError):  # Each rank may have been given its own.
            is_valid = isinstance(update_info, dict) and update_info.keys() == {"path"}
            if not (is_valid and isinstance(update_info["path"], str | os.PathLike)):
                raise UnweightError(
                    'update_info: must be {"path": PATH}, for a step of a WeightSender'
                )
        with set_current_vllm_config(self.vllm_config):
            self.receive_weights(StepInfo(**update_info))

    @torch.no_grad()
    def receive_weights(self, update_info: StepInfo) -> None:
        replica, shown = self._replica, without_secrets(update_info.path)
        with _on_every_rank(UnweightError):
            replica.advance(update_info.path)
            # In order of name, as at start-up: a model's loader expects a layer's tensors together.
            tensors = {name: replica.view(name) for name in sorted(replica.versions)}
            slots = rehearse(self.model, tensors.items(), shown)
        applied, self._applied = self._applied, {}  # If it fails now, the next loads everything.
        changed = {name for name, now in replica.versions.items() if now != applied.get(name)}
        # Equal tensors share an address.
        unchanged = {tensors[name].data_ptr() for name in tensors.keys() - changed}
        unchanged -= {tensors[name].data_ptr() for name in changed}
        with _on_every_rank(functools.partial(PartialUpdate.of, shown)):
            update.apply(self.model, slots, unchanged, self.model_config.dtype)
            if self.device.type != "cpu":
                torch.accelerator.synchronize()
        self._applied = replica.versions

    def shutdown(self) -> None:
        """Drop the host's copy."""
        self._replica = Replica()
        self._applied = {}


def _cannot_update(what: str) -> UnweightError:
    return UnweightError(f"the weight-transfer backend unweight cannot update {what}")


def _groups() -> list[Any]:
    """The groups that together link the ranks of one engine."""
    groups = get_tp_group(), get_pcp_group(), get_pp_group()
    return [group for group in groups if group.world_size > 1]


@contextmanager
def _on_every_rank(error_for: Callable[[str], Exception]) -> Iterator[None]:
    """If the block fails on one rank it fails on all, so that they stay on the same weights."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    message = failure and (str(failure) or repr(failure))
    for group in _groups():
        messages: list[Any] = [None] * group.world_size
        dist.all_gather_object(messages, message, group.cpu_group)
        message = next(filter(None, messages), None)
    if message:
        raise error_for(message) from failure


@functools.cache
def _report_from_last_rank() -> None:
    """Patches the worker, so that of an engine's ranks only the last reports a failed update.

    vLLM reads the ranks' replies in order, and stops at the first error. A reply left unread would
    be taken for that of the next call.
    """
    update_weights = Worker.update_weights

    @functools.wraps(update_weights)
    def update_quietly(worker: Any, update_info: Any) -> None:
        try:
            update_weights(worker, update_info)
        except (UnweightError, PartialUpdate):
            # Under an external launcher, each rank answers a caller of its own.
            is_alone = worker.parallel_config.distributed_executor_backend == "external_launcher"
            if is_alone or all(group.is_last_rank for group in _groups()):
                raise

    Worker.update_weights = update_quietly
