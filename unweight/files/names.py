"""What a file or a tensor is for, judged by its name."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from unweight.errors import UnweightError

MANIFEST_NAME = "unweight.json"
CONTAINER_NAME = "unweight-{:05}.safetensors"
STAGING_SUFFIX = ".unweight-partial"
NOTE_NAME = ".unweight-deltas"  # Beside a base: the other folders that hold its deltas.

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
EXPORT_SUFFIXES = (".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite")
_TENSOR_SUFFIXES = (*PICKLE_SUFFIXES, *EXPORT_SUFFIXES)
# No stock loader takes these for a model's weights, and a processor may read a small one.
ARRAY_SUFFIXES = (".npy", ".npz", ".pkl", ".joblib", ".hdf5", ".keras", ".nemo", ".distcp")

# What transformers and diffusers read beside the weights: configs, vocabularies, templates, code.
_LOADED = re.compile(r".*\.(?:json|txt|jinja|py|codes|spm|tiktoken|model(?:\.v\d+)?)")
_OWN_NAME = re.compile(r"unweight\.json|unweight-\d{5,}\.safetensors", re.IGNORECASE)
_SECRET = re.compile(
    r"""(?:.*/)?(?:
        [^/]*\.env | \.env\.(?!example$|sample$|template$|dist$)[^/]+ | \.envrc
        | [._]netrc | \.git-credentials | \.pypirc | \.npmrc | \.pgpass | \.s3cfg | \.boto
        | id_(?:rsa|dsa|ecdsa|ed25519) | (?![^/]*pub)[^/]*key\.pem
        | \.(?:ssh|aws|azure|gnupg)/.+ | \.kube/config | \.docker/config\.json | \.dvc/config\.local
        | \.?huggingface/(?:token|stored_tokens) | \.?hf_token(?:\.txt)? | kaggle\.json
        | (?:application_default_)?credentials\.json | \.?secrets\.(?:toml|json|ya?ml)
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# `Path` leaves one of a URL's two slashes. A scheme of one letter is a drive of Windows.
_URL = re.compile(r"([A-Za-z][\w+.:-]+):[/\\]+(?:[^/]*@)?([^?#]*)")
_TENSOR_ROLES = {
    "mlp": r"(^|[._])(mlp|ffn?|feed_?forward|experts?|moe|fc[12]|linear[12]|DenseReluDense)[._]"
    r"|\.intermediate\.dense\.|\d\.output\.dense\.",
    "attention": r"attn|attention",
    "embedding": r"embed|lm_head|(^|\.)(wte|wpe|shared)\.",
}


def as_local(given: str | os.PathLike[str]) -> Path:
    """What a user gave as a path on this machine. A URL is refused, and named without secrets."""
    if url := _URL.match(os.fspath(given)):
        path = f"{url[1]}://{url[2]}"
        raise UnweightError("is a URL, and only a local path will do here", path=path)
    return Path(given)


def is_weights(path: str) -> bool:
    name = PurePosixPath(path).name
    # macOS leaves "._" twins on external drives: they are named like weights but hold none.
    return name.endswith(".safetensors") and not name.startswith("._")


def is_named_as_tensors(path: str) -> bool:
    """Whether a file has the ending of a format of weights that is not safetensors."""
    name = PurePosixPath(path).name.lower()
    return name.endswith((*_TENSOR_SUFFIXES, *ARRAY_SUFFIXES)) and not name.startswith("._")


def is_secret(path: str) -> bool:
    """Whether a file has a name under which well-known tools keep keys and passwords."""
    return bool(_SECRET.fullmatch(path))


def is_read_by_loaders(path: str) -> bool:
    return bool(_LOADED.fullmatch(path))


def model_name(name: str) -> str:
    """A bundle's name without the ending that `compress` gave it."""
    return re.sub(r"\.(distribution|inference|archive)$", "", name)


def is_bundle_part(path: str) -> bool:
    return bool(_OWN_NAME.fullmatch(path))


def container_number(name: str) -> int:
    """The number in a container's name, or 0 for any other name."""
    found = re.fullmatch(r"unweight-(\d{5,18})\.safetensors", name)
    return int(found[1]) if found else 0


def holds_bundle(names: Collection[str]) -> bool:
    """Whether a folder with these files is a bundle. Either file is enough, if it is damaged."""
    at_top = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return any(map(is_bundle_part, at_top)) or (MANIFEST_NAME in names and not at_top)


def is_bundle(folder: Path) -> bool:
    """Whether `folder` is a bundle, even a damaged one. One that cannot be listed is not."""
    try:
        return holds_bundle(os.listdir(folder))
    except OSError:
        return False


def lies_loose(path: str) -> bool:
    """Whether a side file can lie in a bundle under its own name, and not inside a container.

    It cannot if a hub would rewrite or skip it, or if a stock loader would take it for weights.
    """
    parts = path.lower().split("/")
    return not (
        any(part.startswith(".") for part in parts)
        or parts[-1] == "readme.md"
        or parts[-1].endswith((".index.json", *_TENSOR_SUFFIXES))
        or is_bundle_part(parts[0])
    )


def tensor_role(name: str, dimensions: int) -> str:
    """One of mlp, attention, embedding and other. Only matrices get the first three."""
    if dimensions >= 2 and not name.endswith("bias"):
        for role, pattern in _TENSOR_ROLES.items():
            if re.search(pattern, name, re.IGNORECASE):
                return role
    return "other"
