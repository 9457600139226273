"""The one way by which compressed weights enter a model, and the way back."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unweight.plans import check_resident, projection_of, read_plan
from unweight.torch.layers.compressed import CompressedLayer
from unweight.torch.loading import planning
from unweight.torch.loading.packing import Shard, pack, prepare
from unweight.torch.loading.parameters import ModelParameter, parameters_of
from unweight.torch.packed import PackedWeight
from unweight.torch.weight.parameter import WHY_DENSE, CompressedParameter, packed_of
from unweight.torch.weight.sharing import leave_other_processes

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """A parameter to compress, and where it goes."""

    parameter: ModelParameter
    device: torch.device
    values: Tensor | None = None  # In place of its own.
    shard: Shard | None = None

    def tensor(self) -> Tensor:
        return self.parameter.tensor() if self.values is None else self.values


class Installer:
    """Compresses parameters as a user's `resident`, `exact` and `plan` ask."""

    def __init__(
        self,
        resident: str = "palette",
        exact: bool = False,
        plan: str | os.PathLike[str] | None = None,
    ) -> None:
        check_resident(resident)
        self._resident, self._exact = resident, exact
        self._plan = None if plan is None else read_plan(Path(plan))

    def resident_of(self, parameter: ModelParameter) -> str:
        paths = [owner.path for owner in parameter.owners]
        return self._plan.resident_of(paths, self._resident) if self._plan else self._resident

    def pack(self, jobs: Sequence[Job]) -> Iterable[tuple[ModelParameter, PackedWeight]]:
        """Each job's result, made when it is asked for. The model is not changed."""
        if self._plan:
            matrices = [job.parameter for job in jobs if len(job.parameter.shape) == 2]
            self._plan.check_model(
                {o.path: (p.shape[0], p.shape[1]) for p in matrices for o in p.owners}
            )
        if self._plan and jobs:
            planning.check_hardware(self._plan, jobs[0].device)
        prepare((j.tensor(), j.device, self.resident_of(j.parameter)) for j in jobs if not j.shard)
        for job in jobs:
            resident, parts = self.resident_of(job.parameter), job.parameter.parts
            yield job.parameter, pack(job.tensor(), job.device, resident, parts, job.shard)

    def install(self, results: Iterable[tuple[ModelParameter, PackedWeight]]) -> None:
        """Put what `pack` gives in the model. Each dense weight is freed before the next."""
        for parameter, packed in results:
            parameter.install(packed, self._exact)

    def apply_plan(self, model: nn.Module) -> None:
        planning.set_choices(
            planning.linears_by_setting(model), self._plan.batches if self._plan else {}
        )


def uninstall(model: nn.Module) -> None:
    """Make every compressed parameter dense, and every layer plain.

    A matrix is trainable again unless the user has frozen it.
    """
    leave_other_processes(model)
    for parameter in list(model.parameters()):
        if isinstance(parameter, CompressedParameter):
            parameter.make_dense(None)
        vars(parameter).pop(WHY_DENSE, None)
    for module in model.modules():
        if isinstance(module, CompressedLayer):
            module.swap_out()


def report_dense(model: nn.Module, subject: str, min_share: float = 0) -> None:
    """Warn of the matrices that are still dense, if they are over that share of all weights."""
    names: defaultdict[str, dict[str, None]] = defaultdict(dict)
    dense = packed = 0
    for parameter in parameters_of(model):
        weight = parameter.tensor()
        if packed_of(weight):
            packed += weight.numel()
        elif weight.ndim >= 2:
            names[parameter.why_dense()][projection_of(parameter.name)] = None
            dense += weight.numel()
    if dense > min_share * (dense + packed):
        reasons = (
            f"{', '.join(list(some)[:3])}{' and more' * (len(some) > 3)} ({reason})"
            for reason, some in names.items()
        )
        share = f"{dense / (dense + packed):.1%} of the model" if packed else "the model"
        logger.warning(f"{subject}: {share} stays dense: {'; '.join(reasons)}")
