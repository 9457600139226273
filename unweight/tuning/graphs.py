"""Times GPU work under CUDA graphs, so that the host's launch costs are left out."""

from collections.abc import Callable, Mapping

import torch

from unweight.torch.fusion.cuda_graph import Graph
from unweight.tuning.timing import median_seconds


def graph_seconds(
    candidates: Mapping[str, Callable[[], object]], rounds: int = 7, replays: int = 10
) -> dict[str, float]:
    """The median time of one run of each candidate."""
    device = torch.device("cuda", torch.cuda.current_device())

    def captured(run: Callable[[], object]) -> Callable[[], None]:
        graph = Graph(run, device)

        def replay() -> None:
            for _ in range(replays):
                graph.replay()
            torch.cuda.synchronize()

        return replay

    seconds = median_seconds({name: captured(run) for name, run in candidates.items()}, rounds)
    return {name: taken / replays for name, taken in seconds.items()}
