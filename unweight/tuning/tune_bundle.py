"""`unweight tune`: from a bundle to a plan file."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from unweight.errors import UnweightError
from unweight.files.access import OWNER, readers_of
from unweight.files.output import staged_file
from unweight.files.remote import RemoteFolder
from unweight.integrations.models import from_pretrained
from unweight.integrations.transformers.loading.dense import quieten_transformers
from unweight.plans import read_plan
from unweight.torch.loading import planning
from unweight.torch.loading.device_map import one_device
from unweight.tuning.tuner import DecodeTimer, tune


def tune_bundle(
    folder: Path | RemoteFolder,
    output: Path,
    batch_sizes: Sequence[int],
    budget_bytes: int | None,
    device_name: str,
    say: Callable[[str], None],
    force: bool,
) -> dict[str, Any]:
    if output.exists():
        try:
            read_plan(output)
        except UnweightError:
            raise UnweightError(f"{output}: exists and is no plan; choose another output") from None
    device = one_device(device_name)
    quieten_transformers()
    if isinstance(folder, Path):
        given, readers = str(folder), readers_of([folder], output)
    else:
        given, readers = folder.url.in_full, OWNER
    # Opened first, so that a bad output costs no tuning.
    with staged_file(output, force, readers) as draft:
        # Under a budget the larger form may not fit, so the smaller one is loaded, on the host.
        model = from_pretrained(given, "palette" if budget_bytes is None else "huffman")
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise UnweightError(
                f"{folder}: holds a {type(model).__name__}, and only causal models are tuned"
            )
        if not planning.linears_by_setting(model):
            raise UnweightError(f"{folder}: has no compressed layers to tune")
        plan, rates, memory = tune(
            model, device, batch_sizes, DecodeTimer(model), budget_bytes, say
        )
        notes = [
            f"# Batch {size}: {a:.1f} tokens/s by default, and {b:.1f} with this plan.\n"
            for size, (a, b) in rates.items()
        ]
        draft.write_text("".join(notes) + plan.to_toml(), "utf-8")
    return {
        "plan": str(output),
        "hardware": str(plan.hardware),
        "hard_layers": list(plan.hard_layers),
        "memory_bytes": memory,
        "memory_budget_bytes": budget_bytes,
        "batches": [
            {"batch_size": size, "tokens_per_second": {"before": before, "after": after}}
            for size, (before, after) in rates.items()
        ],
    }
