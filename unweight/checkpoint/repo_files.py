"""Picks the files of a Hub repository that a job needs, from their names alone."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from unweight.files.names import (
    MANIFEST_NAME,
    PICKLE_SUFFIXES,
    holds_bundle,
    is_bundle_part,
    is_named_as_tensors,
    is_read_by_loaders,
    is_weights,
    lies_loose,
)

_SHARD = re.compile(r"-\d+-of-\d+")
# The names under which transformers, diffusers, PEFT and OpenCLIP save one model in each format.
_SAVED = re.compile(
    r"(?:diffusion_)?(?:pytorch_|tf_|flax_|rust_)?(?P<model>model|adapter_model|open_clip_model)"
    r"(?P<variant>\.\w+)?\.(?:safetensors|bin|h5|msgpack|ot)"
)
_PRECISION = r"(?:[._-](?:b?fp?\d+|q?u?int\d\w*|i?q\d\w*|bnb4|o\d|quantized|merged))*"
_ONNX = r"\.onnx(?:[._]data(?:_\d+)?)?"
# The parts into which Optimum and transformers.js cut a model, in a folder named for the runtime.
_PART = r"(?:(?:en|de)coder_|decoder_with_past_|text_|vision_)?model|embed_tokens|vision_encoder"
_EXPORTS = (
    rf"model{_PRECISION}(?:{_ONNX}|\.tflite)",
    rf"(?:(?:en|de)coder|decoder_with_past)_model{_PRECISION}{_ONNX}",
    rf"onnx/(?:{_PART}){_PRECISION}{_ONNX}",
    rf"(?:openvino/)?openvino_model{_PRECISION}\.(?:bin|xml)",
    r"coreml/.+\.mlpackage/.+",
)
_NATIVE_CHECKPOINT = r"(?:original/)?consolidated(?:\.\d+)?\.pth"  # Meta's and Mistral's own.


def to_store(names: list[str], model_name: str, is_archive: bool = False) -> list[str]:
    """A bundle's own files, or all of a model's but its weights in other formats.

    An archive lacks only the exports. Another checkpoint may be finer, or of another step.
    """
    if holds_bundle(names):
        return [n for n in names if is_bundle_part(n) or (lies_loose(n) and not is_weights(n))]
    copies = other_formats(names, model_name, only_exports=is_archive)
    return [name for name in names if name not in copies]


def to_use_as_base(names: list[str], wanted: Collection[str] = ()) -> list[str]:
    """What to download first of a base: a bundle's manifest, or the files that hold `wanted`."""
    if holds_bundle(names):
        return [MANIFEST_NAME]
    if wanted and set(wanted) <= set(names):
        return list(wanted)
    others = [name for name in names if is_named_as_tensors(name)]
    weights = list(filter(is_weights, names))
    return weights + others if not (weights and all(map(is_weights, wanted))) else weights


def to_load(names: list[str], subfolder: str = "", variant: str | None = None) -> list[str]:
    """The files that loading reads: a bundle, or one variant of a model or a diffusers pipeline."""
    if holds_bundle(names):
        return to_store(names, "")
    root = PurePosixPath(subfolder.strip("/"))
    is_pipeline = str(root / "model_index.json") in names
    folders: dict[PurePosixPath, list[str]] = {}
    for path in map(PurePosixPath, names):
        is_part = is_pipeline and root in path.parents
        if is_part or path.parent in (root, root / "additional_chat_templates"):
            folders.setdefault(path.parent, []).append(path.name)
    wanted = []
    for folder, files in folders.items():
        # Weights beside a pipeline's index are the whole of it again, as a single file.
        weights = [] if is_pipeline and folder == root else _weights_to_load(files, variant)
        loaded = filter(is_read_by_loaders, files)
        wanted += [str(folder / name) for name in (*loaded, *weights)]
    return sorted(wanted)


def _weights_to_load(files: list[str], variant: str | None) -> list[str]:
    """The variant if there is one, else the plain weights, else any that a loader could mean."""
    weights = list(filter(is_weights, files))
    saved = {name: key for name in weights if (key := _saved_model(name))}
    for suffix in (f".{variant}", ""):
        if any(key == f"model{suffix}" for key in saved.values()):
            return [n for n, key in saved.items() if key in (f"model{suffix}", "adapter_model")]
    return weights


def other_formats(
    names: Collection[str], model_name: str, only_exports: bool = False
) -> dict[str, str]:
    """The files that hold the weights of a safetensors file in another format, each with a reason.

    Only the names that the libraries and their exporters give such files count. Any other pickle
    or export may be the only copy of something.
    """
    originals: dict[tuple[PurePosixPath, str], str] = {}
    for path in sorted(map(PurePosixPath, filter(is_weights, names))):
        if key := _saved_model(path.name):
            originals.setdefault((path.parent, key), str(path))
    gguf = rf"(?:(?:ggml-)?model|{re.escape(model_name)}){_PRECISION}\.gguf"
    patterns = (*_EXPORTS, gguf) if only_exports else (*_EXPORTS, gguf, _NATIVE_CHECKPOINT)
    export = re.compile("|".join(patterns), re.IGNORECASE)
    copies = {}
    for path in (PurePosixPath(name) for name in names if not is_weights(name)):
        keys = [] if only_exports else [(path.parent, _saved_model(path.name) or "")]
        keys += [
            (folder, "model")
            for folder in path.parents
            if export.fullmatch(_SHARD.sub("", str(path.relative_to(folder))))
        ]
        if original := next((originals[key] for key in keys if key in originals), None):
            copies[str(path)] = f"named as another format of {_SHARD.sub('-*', original)}"
    return copies


def _saved_model(file_name: str) -> str | None:
    """Which model and variant a library saves under this name, whatever the format and shard."""
    match = _SAVED.fullmatch(_SHARD.sub("", file_name).replace("clip_pytorch_", "clip_"))
    return match["model"] + (match["variant"] or "") if match else None


def explain_no_weights(names: Collection[str]) -> str | None:
    """Why these files are neither a model that can be run nor a bundle. None if they are."""
    if holds_bundle(names) or any(map(is_weights, names)):
        return None
    cure = "which can be stored but not run; convert it to safetensors first"
    for name in names:
        if name.endswith(".gguf"):
            return f"holds no .safetensors file, only GGUF ({name}), {cure}"
        if name.endswith(PICKLE_SUFFIXES):
            return f"holds no .safetensors file, only a pickle ({name}), {cure}"
    return "holds no .safetensors file, and no other format can be run"
