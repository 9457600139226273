"""`--load-format unweight`: vLLM's weights come from a bundle."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from vllm.model_executor.model_loader import BaseModelLoader

from unweight.errors import UnweightError, changed_error
from unweight.files.urls import without_secrets
from unweight.integrations.vllm.remote import URLS_KEY

if TYPE_CHECKING:
    from unweight.torch.loading.tensors import StoredTensor

_OPTIONS = ("base", "variant")  # Of --model-loader-extra-config.


class BundleLoader(BaseModelLoader):
    """Reads a bundle of any kind, one dense tensor at a time. A plain model is read alike."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        if unknown := sorted(load_config.model_loader_extra_config.keys() - {*_OPTIONS, URLS_KEY}):
            raise UnweightError(
                f"--model-loader-extra-config: has {unknown[0]!r}, and --load-format unweight "
                f"takes only {' and '.join(map(repr, _OPTIONS))}"
            )
        self._opened: dict[str, dict[str, StoredTensor]] = {}

    def download_model(self, model_config: Any) -> None:
        self._tensors(model_config)

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        has_head = any(name.endswith("lm_head.weight") for name in self._tensors(model_config))
        if has_head and getattr(model_config.hf_config, "tie_word_embeddings", False):
            # vLLM does this itself for a head that it can see, and ties it again if it is a copy.
            model_config.hf_config.tie_word_embeddings = False
            model_config.hf_config.get_text_config().tie_word_embeddings = False
            model_config.word_embeddings_untied_by_checkpoint = True
        model: nn.Module = super().create_model(vllm_config, model_config, prefix)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        from unweight.integrations.vllm.ledger import Ledger

        load: Any = model.load_weights
        weights = self.get_all_weights(model_config, model)
        # Our quantization keeps its own ledger. Others, and drafts, may leave weights out.
        if model_config.quantization is None and model_config.runner_type != "draft":
            Ledger(model, model_config.model).load(load, weights)
        else:
            load(weights)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        from unweight.torch.loading.tensors import expect

        if getattr(model, "secondary_weights", ()):
            raise UnweightError(
                f"{model_config.model}: takes weights from other repositories too, which "
                f"--load-format unweight cannot read; decompress it"
            )
        # In order of name, a layer's tensors come together, so that one layer is dense at a time.
        tensors = self._tensors(model_config)
        expect(tensors[name] for name in sorted(tensors))
        return ((name, tensors[name]()) for name in sorted(tensors))

    def _tensors(self, model_config: Any) -> "dict[str, StoredTensor]":
        from unweight.checkpoint.hub import is_hub_id
        from unweight.torch.loading.source import Source

        if (name := model_config.model) not in self._opened:
            # A draft is loaded with its target's settings.
            is_draft = model_config.runner_type == "draft"
            extra = dict(self.load_config.model_loader_extra_config)
            url = extra.pop(URLS_KEY, {}).get(name)
            options = {} if is_draft else extra
            options |= {"token": model_config.hf_token, "cache_dir": self.load_config.download_dir}
            if is_hub_id(name):
                options["revision"] = model_config.revision
            source = Source(url or name, options)
            if url and source.folder.name != Path(name).name:  # vLLM has read another config.
                raise changed_error(without_secrets(url), "was replaced")
            source.check_side_files()
            self._opened[name] = source.tensors()
        return self._opened[name]
