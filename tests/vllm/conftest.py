"""scripts/test-vllm runs these tests, in a venv that has vLLM. Elsewhere they are left out."""

import importlib.metadata
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

# vLLM reads these as it is imported. Without an address it would look for one on the network.
SETTINGS = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "UNWEIGHT_TESTS_PID": str(os.getpid()),  # The stand-ins end vLLM's processes when it ends.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Each new process takes many seconds to import vLLM.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}

if any(importlib.metadata.distributions(name="vllm-cpu-stand-ins")):
    os.environ.update(SETTINGS)
    os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # It is in whole GiB, and overrides our size.
    os.environ.setdefault("VLLM_CACHE_ROOT", str(Path(sys.prefix, "cache")))
    sys.path.append(str(Path(__file__).parent))
else:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session", autouse=True)
def inspect_models_here():
    """vLLM would start a process for each family, so as not to touch a GPU in this one."""
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()):
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model with biases, an untied head and a vocabulary that vLLM pads."""
    from engines import tiny_model

    return tiny_model(tmp_path_factory.mktemp("llama"), "llama", attention_bias=True)


@pytest.fixture(scope="session")
def llama_scores(llama):
    from engines import stock_scores

    return stock_scores(llama)


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    """For tests that change vLLM's code for a model. vLLM 0.36 runs Llama with transformers'."""
    from engines import tiny_model

    return tiny_model(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=None)


@pytest.fixture(scope="session")
def mistral_scores(mistral):
    from engines import stock_scores

    return stock_scores(mistral)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """Tiny experts. vLLM gives this family's embedding no quantization, and ties the head to it."""
    from engines import tiny_model

    folder = tmp_path_factory.mktemp("moe")
    return tiny_model(
        folder, "granitemoe", num_local_experts=4, num_experts_per_tok=2, tie_word_embeddings=True
    )


@pytest.fixture(scope="session")
def moe_scores(moe):
    from engines import stock_scores

    return stock_scores(moe)
