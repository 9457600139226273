"""Feeds a bundle and its source the same text, and compares their logits."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight.bundle.side_files import side_files_of
from unweight.errors import UnweightError
from unweight.files.remote import RemoteFolder
from unweight.integrations.transformers.loading.dense import load_dense, quieten_transformers
from unweight.integrations.transformers.loading.pretrained import load_folder
from unweight.integrations.transformers.text.load import read_tokenizer

TEXT = (
    "A river carries more than water. Every spring, melting snow loosens sand and clay from the "
    "mountains, and the current moves them toward the sea. Where the land grows flat the river "
    "slows, and the heaviest grains settle first. Over thousands of years these layers build a "
    "delta, whose soil is among the richest on Earth. People have farmed such places since before "
    "they could write, and some of the oldest records that we have are lists of grain and of "
    "floods."
)


@torch.no_grad()
def compare_logits(
    bundle: Path | RemoteFolder, source: Path, base: str | None = None
) -> dict[str, Any]:
    """A report on how the bundle's logits, exact and fused, differ from the source's.

    The models are loaded in turn, so only one is in memory at a time.
    """
    if not source.is_dir():
        raise UnweightError(f"{source}: is one file, and --logits needs the model's whole folder")
    quieten_transformers()
    ids = torch.tensor([read_tokenizer(side_files_of(bundle))(TEXT)["input_ids"]])

    def logits_of(model: Any) -> Tensor:
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise UnweightError(
                f"{bundle}: holds a {type(model).__name__}, and --logits needs a causal model"
            )
        logits: Tensor = model(input_ids=ids).logits[0].float()
        return logits

    def perplexity(logits: Tensor) -> float:
        return float(F.cross_entropy(logits[:-1], ids[0, 1:]).exp())

    expected = logits_of(load_dense(source, {"use_safetensors": True})[0])
    report: dict[str, Any] = {"tokens": ids.numel(), "source_perplexity": perplexity(expected)}
    for mode in ("exact", "fused"):
        actual = logits_of(load_folder(bundle, exact=mode == "exact", base=base))
        differs = actual.view(torch.int32) != expected.view(torch.int32)
        report[mode] = {
            "identical": not differs.any(),
            "top1_agreement": float((actual.argmax(-1) == expected.argmax(-1)).float().mean()),
            "perplexity": perplexity(actual),
            "largest_difference": float((actual - expected).abs().where(differs, 0).max()),
        }
    return report
