"""Real models, cut small enough for a stand-in of a GPU."""

import safetensors
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 384


def cut_down(folder, cli, **sizes):
    """A real model with one layer and these sizes, as ./bundle. It returns the same in FP32.

    Each tensor is the leading corner of the real one.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update({"num_hidden_layers": 1, "vocab_size": VOCABULARY, **sizes})
    if getattr(config, "layer_types", None):
        del config.layer_types[1:]
    dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    dense.save_pretrained("source")
    path = "source/model.safetensors"
    with safetensors.safe_open(folder / "model.safetensors", "pt") as real:
        corners = {
            name: real.get_slice(name)[tuple(map(slice, tensor.shape))].contiguous()
            for name, tensor in load_file(path).items()
        }
    save_file(corners, path, {"format": "pt"})
    cli("compress", "source", "--for", "inference", "-o", "bundle")
    return transformers.AutoModelForCausalLM.from_pretrained("source", dtype=torch.float32)
