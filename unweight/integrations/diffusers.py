"""Loads a diffusers pipeline or model, compressed, from a bundle or a plain folder.

diffusers takes no state dict. So each model is built empty and loaded here, and the pipeline's own
`from_pretrained` is handed the models.
"""

import logging
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from unweight.errors import UnweightError
from unweight.files.names import is_weights
from unweight.integrations.connect import connect
from unweight.integrations.own_loaders import has_own_loader, run_own_loader
from unweight.integrations.transformers.loading import pretrained
from unweight.torch import require
from unweight.torch.loading.device_map import one_device
from unweight.torch.loading.install import Installer, report_dense
from unweight.torch.loading.source import Source, reject_unknown
from unweight.torch.loading.state import load_state

# isort: split
import torch  # After unweight.torch, which says how to install it.

logger = logging.getLogger(__name__)

_PIPELINE_INDEX = "model_index.json"
# These say how diffusers should read files, which it does not do here.
_IGNORED = ("use_safetensors", "low_cpu_mem_usage", "disable_mmap")


class Opened(str):
    """The folder of a pipeline whose models are loaded, so that auto-loading lets it pass."""


def is_in(source: Source) -> bool:
    """Whether `source` holds a diffusers pipeline or model."""
    names = source.names
    return _PIPELINE_INDEX in names or any(n.startswith("diffusion_pytorch_model") for n in names)


def load(
    source: Source, name: str, installer: Installer, kwargs: dict[str, Any], kind: Any = None
) -> Any:
    """What `kind.from_pretrained` would return, but each model keeps its stored type by default."""
    for package in ("diffusers", "accelerate"):
        require(package, "diffusers")
    import diffusers

    source.check_side_files()
    # It goes on under the caller's name for it, since diffusers is renaming it.
    dtypes = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
    dtype = dtypes.get("dtype") or dtypes.get("torch_dtype")
    for key in _IGNORED:
        kwargs.pop(key, None)
    if kwargs.get("quantization_config") is not None:
        raise UnweightError(f"{name}: cannot be both compressed and quantized")
    device = one_device(kwargs.pop("device_map", None))
    if _PIPELINE_INDEX not in source.names:
        loaded = _load_model(kind, source, installer, dtype, kwargs)
    else:
        kind = kind or diffusers.DiffusionPipeline
        index = kind.load_config(source.folder)
        if kind is diffusers.DiffusionPipeline and "custom_pipeline" not in kwargs:
            # The base class would load an optional part again, though it is handed one.
            kind = getattr(diffusers, str(index.get("_class_name")), kind)
        for part, entry in index.items():
            if part not in kwargs and (part_class := _class_of(entry)):
                wanted = dtype.get(part, dtype.get("default")) if isinstance(dtype, dict) else dtype
                kwargs[part] = _load_part(part_class, source, part, installer, wanted)
        loaded = kind.from_pretrained(Opened(source.folder), **dtypes, **kwargs)
    loaded.register_to_config(_name_or_path=name)
    return loaded if device.type == "cpu" else loaded.to(device)


def _class_of(entry: Any) -> Any:
    """The class of a pipeline's part, if it is a model of diffusers or transformers."""
    import diffusers
    import transformers

    if not isinstance(entry, list | tuple) or len(entry) != 2 or not isinstance(entry[0], str):
        return None
    libraries = {"diffusers": diffusers, "transformers": transformers}
    library = libraries.get(entry[0]) or getattr(diffusers.pipelines, entry[0], None)
    kind = getattr(library, str(entry[1]), None)
    models = diffusers.ModelMixin, transformers.PreTrainedModel
    return kind if isinstance(kind, type) and issubclass(kind, models) else None


def _load_part(kind: Any, pipeline: Source, name: str, installer: Installer, dtype: Any) -> Any:
    import diffusers

    def load_model(kind: Any, folder: Path, args: Any, overrides: dict[str, Any]) -> Any:
        source = _part(pipeline, folder.relative_to(pipeline.folder).as_posix())
        source.check_side_files()
        return _load_model(kind, source, installer, dtype, overrides)

    folder = pipeline.folder / name
    if not issubclass(kind, diffusers.ModelMixin):
        source = _part(pipeline, name)
        return pretrained.load(source, str(folder), installer, {"dtype": dtype}, kind)
    if not has_own_loader(kind, diffusers.ModelMixin):
        return load_model(kind, folder, (), {})
    # It may load several models, as that of several ControlNets does.
    call = partial(kind.from_pretrained, str(folder))
    return run_own_loader(call, diffusers.ModelMixin, pipeline.folder, load_model)


def _part(pipeline: Source, name: str) -> Source:
    source = pipeline.part(name)
    if not any(f".{source.variant}" in file for file in filter(is_weights, source.names)):
        source.variant = None  # A pipeline's variant is for the parts that have it.
    return source


def _load_model(
    kind: Any, source: Source, installer: Installer, dtype: Any, overrides: dict[str, Any]
) -> Any:
    import accelerate
    import diffusers

    config = (kind or diffusers.AutoModel).load_config(source.folder)
    kind = kind or _class_of(["diffusers", config.get("_class_name")])
    if kind is None:
        raise UnweightError(f"{source}: diffusers has no {config.get('_class_name')}")
    if config.get("quantization_config"):
        raise UnweightError(f"{source}: is quantized, which only diffusers itself can load")
    tensors = source.tensors()
    if dtype in (None, "auto"):
        sizes = Counter[torch.dtype]()
        for tensor in tensors.values():
            sizes[tensor.dtype] += tensor.size
        dtype = max(sizes, key=sizes.__getitem__)
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with accelerate.init_empty_weights():
            model, unused = kind.from_config(config, return_unused_kwargs=True, **overrides)
    finally:
        torch.set_default_dtype(default)
    reject_unknown("from_pretrained", {k: v for k, v in unused.items() if k in overrides})
    model._fix_state_dict_keys_on_load(tensors)
    kept_wide = model._keep_in_fp32_modules or ()
    kept_wide = {kept_wide} if isinstance(kept_wide, str) else set(kept_wide)

    def dtype_of(name: str) -> Any:
        return torch.float32 if kept_wide & set(name.split(".")) else dtype

    extra = load_state(model, source.folder, tensors, installer, strict=False, dtype_of=dtype_of)
    if extra:
        logger.warning(f"{source}: has {min(extra)}, which {kind.__name__} does not use")
    connect(model)
    installer.apply_plan(model)
    if not hasattr(model, "decode"):  # A VAE is made of convolutions, and is small.
        report_dense(model, str(source), min_share=0.1)
    return model.eval()
