"""Tiny checkpoints, vLLM engines on them, and what to compare between two engines."""

import contextlib
import gc
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import openai
import psutil
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from unweight import WeightSender
from unweight.cli import main
from unweight.torch.weight.parameter import packed_of

PACKED = {"quantization": "unweight"}
BUNDLE = {"load_format": "unweight"}
TRANSFER = {"weight_transfer_config": {"backend": "unweight"}}
PROMPTS = [list(range(3, 300, 7)), [5, 499, 17]]
KV_CACHE_BYTES = 16 << 20  # 4 sequences of 128 tokens of SmolLM2-135M, and a spare block.


def tiny_model(folder, family, seed=0, **settings):
    sizes = {
        "vocab_size": 500,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": False,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        # Large enough that every weight and bias shows in the output.
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.06)
    model.bfloat16().save_pretrained(folder)
    return folder


def edited(folder, target, edit):
    """A copy of a checkpoint, after `edit` has changed its tensors."""
    shutil.copytree(folder, target)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, target / "model.safetensors")
    return target


def compress(folder, target, *options):
    main(["compress", str(folder), "-o", str(target), *map(str, options)], standalone_mode=False)
    return target


@contextlib.contextmanager
def engine(model, **options):
    usual = {
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": KV_CACHE_BYTES,
        "max_logprobs": -1,
        "max_model_len": 128,
        "max_num_batched_tokens": 128,
        "max_num_seqs": 4,
        "skip_tokenizer_init": True,
    }
    # vLLM collects garbage many times as it starts, which takes longer than all the rest.
    with mock.patch("gc.collect"), contextlib.ExitStack() as cleanup:
        cleanup.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(model), **usual | options)
        cleanup.callback(llm.llm_engine.engine_core.shutdown)
        yield llm
    gc.collect()


@contextlib.contextmanager
def server(path, options, cwd):
    """A client of `vllm serve`, whose model is named smol and must be packed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", path, "--served-model-name=smol"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-model-len=128", "--enforce-eager"]
    command += ['--compilation-config={"custom_ops": ["none"]}']
    command += [f"--kv-cache-memory-bytes={KV_CACHE_BYTES}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, start_new_session=True, **pipes) as process:
        try:
            log = ""
            while "Application startup complete" not in log:
                log += (line := process.stdout.readline())
                assert line, log
            assert "% of their dense size" in log
            yield openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=5
            )
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
            sockets = [one for member in family for one in member.net_connections()]
            assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def served_scores(client, prompt):
    """What `scores` gives for one prompt. The client's own method for this route is deprecated."""
    usual = {"model": "smol", "temperature": 0, "max_tokens": 1, "echo": True, "logprobs": 0}
    reply = client.post("/completions", body=usual | {"prompt": prompt}, cast_to=object)
    return torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def model_of(llm):
    (model,) = llm.apply_model(lambda model: model)
    return model


def weights_of(llm):
    """Each parameter's bits."""
    return {name: p.clone().view(torch.int16) for name, p in model_of(llm).named_parameters()}


def packed_names(llm):
    return {name for name, p in model_of(llm).named_parameters() if packed_of(p)}


def scores(llm, prompts=PROMPTS, **options):
    """The log-probability of each token of the prompts, and of the likeliest after each prompt."""
    settings = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, logprobs=0)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    found = []
    for result in llm.generate(requests, settings, use_tqdm=False, **options):
        steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        found += [entry.logprob for step in steps for entry in step.values()]
    return torch.tensor(found)


def next_token_scores(llm, **options):
    """The log-probabilities of the whole vocabulary after each prompt."""
    settings = SamplingParams(temperature=0, max_tokens=1, logprobs=-1)
    requests = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    results = llm.generate(requests, settings, use_tqdm=False, **options)
    steps = (result.outputs[0].logprobs[0] for result in results)
    return torch.tensor([step[token].logprob for step in steps for token in sorted(step)])


def stock_scores(model, **options):
    with engine(model, **options) as llm:
        return scores(llm)


def assert_agree(found, expected):
    """For the tiny models, whose logits are below 4, where BF16 has steps of 1/64."""
    error = (found - expected).abs()
    assert error.max() <= 4 / 64 and error.mean() <= 1 / 64
    assert expected.std() > 0.3, "a model that predicts nothing would agree with any other"


class Trainer:
    """Changes a checkpoint's tensors in memory, and sends them."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.tensors = load_file(model / "model.safetensors")
        self.sender = WeightSender(folder / "steps")
        torch.manual_seed(0)

    def step(self, pattern=""):
        """Moves a tenth of the weights of the tensors whose names match, and sends them all."""
        names = [name for name in self.tensors if re.search(pattern, name)]
        assert names
        for tensor in map(self.tensors.get, names):
            tensor += 0.05 * torch.randn(tensor.shape) * (torch.rand(tensor.shape) < 0.1)
        return self.sender.send(self.tensors)

    def send_with(self, changes):
        tensors = self.tensors | changes
        return self.sender.send({name: t for name, t in tensors.items() if t is not None})

    def saved(self):
        return edited(self.model, self.folder / "saved", lambda old: old.update(self.tensors))

    def fresh_scores(self, **options):
        return stock_scores(self.saved(), **options)


def update(llm, path):
    llm.start_weight_update()
    llm.update_weights({"update_info": {"path": str(path)}})
    llm.finish_weight_update()
