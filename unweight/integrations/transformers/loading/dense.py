"""Has transformers build a model: finds its class and its configs, and hands it the weights."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from unweight.errors import UnweightError
from unweight.torch import require


def quieten_transformers() -> None:
    """Turn off transformers' progress bars, for commands that show their own."""
    require("transformers")
    import transformers

    transformers.logging.disable_progress_bar()


def load_dense(
    folder: Path,
    kwargs: dict[str, Any],
    read_state_dict: Callable[[Any], dict[str, torch.Tensor]] | None = None,
    model_class: Any = None,
    model_args: Sequence[Any] = (),
) -> Any:
    """The model and its loading information. It is of the config's class unless one is given.

    `read_state_dict` is given the config. Without it, transformers reads the weights in `folder`.
    """
    import transformers

    trusts_code = kwargs.get("trust_remote_code")
    model_class, config, kwargs = identify(folder, kwargs, model_class)
    # A class's own loader needs the folder, so with a state dict it is the caller's to run.
    loader: Any = transformers.PreTrainedModel if read_state_dict else model_class
    if model_class.can_generate() and kwargs.get("generation_config") is None:
        kwargs["generation_config"] = _read_generation_config(folder, config)
    with torch.device("cpu"):  # transformers would read every weight, to move it to another.
        model, info = loader.from_pretrained.__func__(
            model_class,
            None if read_state_dict else folder,
            *model_args,
            config=config,
            state_dict=read_state_dict and read_state_dict(config),
            output_loading_info=True,
            **kwargs,
        )
    if trusts_code and model.can_generate() and (folder / "custom_generate/generate.py").exists():
        generate = model.load_custom_generate(folder, trust_remote_code=True)
        model.generate = partial(generate, model=model)
    return model, info


def identify(
    folder: Path, kwargs: dict[str, Any], model_class: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """The model's class, its config, and those of `kwargs` that the config did not take."""
    import transformers

    kwargs = dict(kwargs)
    config, trusts_code = kwargs.pop("config", None), bool(kwargs.get("trust_remote_code"))
    if not isinstance(config, transformers.PreTrainedConfig):
        config, kwargs = _read_config(Path(config or folder), kwargs, model_class)
    return model_class or _model_class(folder, config, trusts_code), config, kwargs


def _model_class(folder: Path, config: Any, trusts_code: bool) -> Any:
    import transformers

    names = config.architectures or []
    model_class: Any = getattr(transformers, names[0], None) if names else None
    own_classes = [
        r for k, r in getattr(config, "auto_map", {}).items() if k.startswith("AutoModel")
    ]
    if own_classes and trusts_code:
        reference = next((r for r in own_classes if r.rpartition(".")[2] in names), own_classes[0])
        model_class = transformers.dynamic_module_utils.get_class_from_dynamic_module(
            reference, folder
        )
    if model_class is None:
        for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
            model_class = model_class or mapping.get(type(config), None)
    if model_class is None:
        raise UnweightError(f"{folder}: transformers has no model for {type(config).__name__}")
    return model_class


def _read_config(path: Path, kwargs: dict[str, Any], model_class: Any) -> Any:
    """The config with the overrides among `kwargs` applied, and the rest of `kwargs`."""
    import transformers

    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise UnweightError(f"{file}: is missing; transformers needs the model's whole folder")
    # Only the loader can resolve dtype="auto" or merge quantizations, and not a config.
    for_loader = ("dtype", "torch_dtype", "quantization_config")
    kept = {key: kwargs.pop(key) for key in for_loader if key in kwargs}
    kwargs.setdefault("trust_remote_code", False)
    config_class = model_class.config_class if model_class else transformers.AutoConfig
    try:
        config, rest = config_class.from_pretrained(path, return_unused_kwargs=True, **kwargs)
    except (OSError, ValueError) as error:
        raise UnweightError(f"{file}: {str(error).splitlines()[0]}") from error
    return config, rest | kept


def _read_generation_config(folder: Path, config: Any) -> Any:
    from transformers import GenerationConfig

    if (folder / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(folder)
    if (folder / "config.json").exists():  # Older models keep these settings here.
        return GenerationConfig.from_pretrained(
            folder, config_file_name="config.json", _from_model_config=True
        )
    return GenerationConfig.from_model_config(config)
