"""The vLLM plug-in: a quantization, a load format and a weight-transfer backend named unweight."""

import functools


@functools.cache
def register() -> None:
    """The entry point, which every vLLM process runs. It makes the names known, and no more.

    Our native code, operators and hooks are loaded only when one of the names is used.
    """
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.model_loader import register_model_loader

    from unweight.integrations.vllm.config import UnweightConfig
    from unweight.integrations.vllm.loader import BundleLoader
    from unweight.integrations.vllm.remote import accept_urls

    accept_urls()
    register_quantization_config("unweight")(UnweightConfig)
    register_model_loader("unweight")(BundleLoader)
    WeightTransferEngineFactory.register_engine("unweight", f"{__name__}.transfer", "StepTransfer")
