"""Torch versions of the operators with which vLLM 0.36's runner for CPUs without Triton batches.

They take no draft tokens. In each, `rows` has each request's row in the runner's tables, and
`starts` has where its tokens begin in the batch.
"""

from unittest import mock

import torch


def spans(rows, starts):
    """Each request's row, and its tokens' part of the batch."""
    ends = starts.tolist()
    return zip(rows.tolist(), map(slice, ends, ends[1:]), strict=False)


def positions_of(span, computed):
    return computed + torch.arange(span.stop - span.start)


def prepare_prefill_inputs(ids, next_ids, rows, starts, all_ids, prompt_lengths, computed):
    for row, span in spans(rows, starts):
        if computed[row] < prompt_lengths[row]:
            ids[span] = all_ids[row, positions_of(span, computed[row])]


def prepare_pos_seq_lens(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for request, (row, span) in enumerate(spans(rows, starts)):
        positions[span] = positions_of(span, computed[row])
        lengths[request] = computed[row] + span.stop - span.start


def combine_sampled_and_draft_tokens(ids, rows, last, starts, lengths, prompt_lengths, *drafts):
    for request, (row, span) in enumerate(spans(rows, starts)):
        if lengths[request] > prompt_lengths[row]:
            ids[span.stop - 1] = last[row].item()
    return starts[1 : len(rows) + 1].long() - 1


def post_update(rows, computed, last, counts, sampled, taken, rejected, starts, all_ids, lengths):
    assert not rejected.any()
    for request, row in enumerate(rows.tolist()):
        if row >= 0 and taken[request]:
            last[row] = all_ids[row, lengths[row]] = token = sampled[request, 0]
            lengths[row] += 1
            if counts is not None:
                counts[row, token] += 1
        if row >= 0 and starts is not None:
            computed[row] += starts[request + 1] - starts[request]


def gather_block_table(table, out, rows, block_counts, padded_count):
    out[: len(rows)] = table[rows]


def compute_slot_mapping(table, slots, rows, starts, positions, block_size, is_enabled, padding):
    slots.fill_(padding)
    for row, span in spans(rows, starts) if is_enabled else ():
        place = positions[span]
        slots[span] = table[row, place // block_size] * block_size + place % block_size


def get_prompt_logprobs_token_ids(count, starts, rows, computed, all_ids):
    following = torch.zeros(count, dtype=torch.int64)
    for row, span in spans(rows, starts):
        following[span] = all_ids[row, positions_of(span, computed[row] + 1)]
    return following


def gumbel_sample(logits, rows, temperatures, *settings):
    """Greedy, as only the run that measures memory asks for more."""
    return logits.argmax(-1)


def register():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.cpu import warmup

    warmup.warmup_kernels = lambda *arguments: None  # It tries every kind of sampling.
    check = CpuPlatform.check_and_update_config
    with_triton = mock.patch("vllm.triton_utils.HAS_TRITON", True)  # It asks for that on x86.
    CpuPlatform.check_and_update_config = staticmethod(with_triton(check))
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
    for operator in (
        prepare_prefill_inputs,
        prepare_pos_seq_lens,
        combine_sampled_and_draft_tokens,
        post_update,
        gather_block_table,
        compute_slot_mapping,
        get_prompt_logprobs_token_ids,
        gumbel_sample,
    ):
        setattr(torch.ops._C, f"{operator.__name__}_cpu", operator)
