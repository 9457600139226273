"""A vLLM plug-in with torch versions of the CPU operators that only vLLM's CPU build has.

The published wheel is built for CUDA. With these it runs full causal attention, greedy sampling
and SwiGLU experts on a CPU, slowly, and they refuse anything else. All other code is vLLM's own.
"""

import contextlib
import importlib.util
import os
import threading
import time

import psutil
import torch
import torch.nn.functional as F


def slot_mapping(tokens, max_tokens, starts, positions, block_table, stride, slots, block_size, *_):
    for blocks, start, end in zip(block_table, starts.tolist(), starts[1:].tolist(), strict=False):
        place = positions[start:end]
        slots[start:end] = blocks[place // block_size] * block_size + place % block_size


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *settings):
    """A cache is laid out as (block, head, token, feature)."""
    for new, cache in ((key, key_cache), (value, value_cache)):
        used, block_size = slots[: len(new)], cache.shape[2]
        cache.transpose(1, 2)[used // block_size, used % block_size] = new[: len(used)]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **settings
):
    assert settings["causal"] and not settings["softcap"] and settings["sliding_window"] == -1
    assert settings["alibi_slopes"] is None and settings["s_aux"] is None
    starts, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        new, positions = slice(*starts[request : request + 2]), torch.arange(length)
        blocks = block_table[request, positions // block_size]
        keys = key_cache.transpose(1, 2)[blocks, positions % block_size]
        values = value_cache.transpose(1, 2)[blocks, positions % block_size]
        visible = positions <= positions[length - len(query[new]) :, None]
        by_head = (tensor.transpose(0, 1).float() for tensor in (query[new], keys, values))
        mixed = F.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
        output[new] = mixed.transpose(0, 1).reshape(output[new].shape)


def cpu_fused_moe(out, x, gate_up, down, gate_up_bias, down_bias, weights, chosen, skip, act, isa):
    assert act == "silu" and gate_up_bias is None and down_bias is None and not skip
    total = torch.zeros(x.shape)
    for expert in range(len(down)):
        gate, up = F.linear(x, gate_up[expert]).chunk(2, -1)
        share = (weights * (chosen == expert)).sum(-1, keepdim=True)
        total += share * F.linear(F.silu(gate) * up, down[expert])
    out.copy_(total)


def fused_gumbel_argmax(logits, seeds):
    """Only the warm-up samples, so the seeds are not used."""
    return torch.multinomial(logits.softmax(-1).nan_to_num(1), 1).flatten()


def end_with_the_tests():
    """Ends a server or a worker when the tests' process does, even if that is killed."""
    tests = int(os.environ.get("UNWEIGHT_TESTS_PID", os.getpid()))

    def watch():
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(tests)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    if tests != os.getpid():
        threading.Thread(target=watch, daemon=True).start()


def register():
    if importlib.util.find_spec("vllm.utils.cpu_triton_utils"):  # vLLM 0.32
        from vllm import _custom_ops as wrappers
        from vllm.utils import cpu_triton_utils

        cpu_triton_utils._compute_slot_mapping_kernel_impl = slot_mapping
    else:
        import vllm_runner_stand_ins
        from vllm import _cpu_ops as wrappers

        vllm_runner_stand_ins.register()
    end_with_the_tests()
    os.register_at_fork(after_in_child=end_with_the_tests)
    native = torch.ops._C
    native.init_cpu_memory_env = lambda nodes: None
    native.greedy_argmax = lambda logits: logits.argmax(-1).flatten()
    native.fused_gumbel_argmax = fused_gumbel_argmax
    native.cpu_attn_reshape_and_cache = cpu_attn_reshape_and_cache
    native.prepack_moe_weight = lambda weight, out, isa: out.copy_(weight)
    native.cpu_fused_moe = cpu_fused_moe
    wrappers.cpu_attn_get_scheduler_metadata = lambda **settings: None
    wrappers.cpu_attention_with_kv_cache = cpu_attention_with_kv_cache
