import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from unweight.integrations.transformers.text.sampling import Sampling, TokenPicker

IDS = torch.tensor([[3, 3]])


@pytest.mark.parametrize("top_k", [20, 1000])
def test_a_seed_picks_what_transformers_picks_among_ties(top_k):
    processors = [TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k), TopPLogitsWarper(0.6)]
    picker = TokenPicker(IDS, processors, samples=True, is_seeded=True)
    for seed in range(30):
        torch.manual_seed(seed)
        logits = (4 * torch.randn(1, 50_000)).round() / 4
        state = torch.get_rng_state()
        expected = torch.multinomial(LogitsProcessorList(processors)(IDS, logits).softmax(-1), 1)
        torch.set_rng_state(state)
        assert picker.pick(logits) == expected


def test_with_no_seed_the_chances_are_the_same():
    torch.manual_seed(0)
    logits = torch.randn(1, 100)
    processors = [TopKLogitsWarper(10), TopPLogitsWarper(0.7), MinPLogitsWarper(0.1)]
    expected = LogitsProcessorList(processors)(IDS, logits).softmax(-1)[0]
    picker = TokenPicker(IDS, processors, samples=True, is_seeded=False)
    picks = torch.tensor([picker.pick(logits.clone()) for _ in range(2000)])
    shares = picks.bincount(minlength=100) / len(picks)
    assert torch.equal(shares > 0, expected > 0)
    assert (shares - expected).abs().max() < 0.035


@pytest.mark.parametrize("top_k", [1, 3, 6, 50])
def test_with_no_seed_top_k_leaves_the_same_tokens_ties_included(top_k):
    torch.manual_seed(0)
    logits = torch.tensor([[0, 1, 0.5, -torch.inf, 0.5, 0.9, -torch.inf]])
    processors = [TopKLogitsWarper(top_k)]
    picker = TokenPicker(IDS, processors, samples=True, is_seeded=False)
    left = processors[0](IDS, logits)[0].isfinite().nonzero()[:, 0].tolist()
    assert sorted({picker.pick(logits.clone()) for _ in range(200)}) == left


def test_penalties_count_only_the_answer():
    class Config:
        temperature = None

    sampling = Sampling(frequency_penalty=0.5, presence_penalty=2)
    (penalise,) = sampling.settings(Config, prompt_tokens=2)["logits_processor"]
    scores = penalise(torch.tensor([[3, 3, 1, 1, 0]]), torch.zeros(1, 4))
    assert scores.tolist() == [[-2.5, -3, 0, 0]]
