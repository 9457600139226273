"""Tiny random models of every kind give transformers' own logits."""

import pytest
import torch
import transformers

import unweight
from unweight.torch.weight.parameter import packed_of

from tensors import assert_same_bits, normal

IDS = torch.tensor([[1, 50, 7, 99, 3], [9, 9, 4, 5, 77]])
TOKENS = {"vocab_size": 200, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = TOKENS | SIZES | {"num_key_value_heads": 2}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
BART = TOKENS | {"d_model": 128, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 200}
T5 = TOKENS | {"d_model": 128, "d_ff": 200, "d_kv": 32, "num_layers": 2, "num_heads": 4}

WORDS = {"input_ids": IDS}
PAIRS = WORDS | {"decoder_input_ids": IDS[:, :3]}
PICTURE = {
    "input_ids": torch.tensor([[1, 199, 199, 199, 199, 7]]),
    "pixel_values": normal(1, 3, 16, 16),
}
SEES = {"vision_config": VISION, "image_token_index": 199}

ARCHITECTURES = {
    "LlamaForCausalLM": (TEXT | {"tie_word_embeddings": True}, WORDS),
    "Qwen2ForCausalLM": (TEXT, WORDS),
    "Qwen3ForCausalLM": (TEXT, WORDS),
    "Gemma3ForCausalLM": (TEXT | {"head_dim": 32}, WORDS),
    "Phi3ForCausalLM": (TEXT, WORDS),
    "GPT2LMHeadModel": (TEXT, WORDS),
    "GPTNeoXForCausalLM": (TEXT, WORDS),
    "OPTForCausalLM": (TEXT | {"ffn_dim": 200}, WORDS),
    "FalconForCausalLM": (TOKENS | SIZES, WORDS),
    "MambaForCausalLM": (TOKENS | {"hidden_size": 128, "num_hidden_layers": 2}, WORDS),
    "MixtralForCausalLM": (TEXT | {"num_local_experts": 4}, WORDS),
    "BertForMaskedLM": (TOKENS | SIZES, WORDS),
    "RobertaForSequenceClassification": (TOKENS | SIZES, WORDS),
    "DebertaV2ForMaskedLM": (TOKENS | SIZES | {"relative_attention": True}, WORDS),
    "ModernBertForMaskedLM": (TOKENS | SIZES, WORDS),
    "ViTForImageClassification": (VISION, {"pixel_values": normal(2, 3, 16, 16)}),
    "T5ForConditionalGeneration": (T5, PAIRS),
    "BartForConditionalGeneration": (BART, PAIRS),
    "WhisperForConditionalGeneration": (
        BART | {"num_mel_bins": 8, "max_source_positions": 6},
        {"input_features": normal(2, 8, 12), "decoder_input_ids": IDS},
    ),
    "LlavaForConditionalGeneration": (SEES | {"text_config": TEXT}, PICTURE),
    "Gemma3ForConditionalGeneration": (
        SEES | {"text_config": TEXT | {"head_dim": 32}, "mm_tokens_per_image": 4},
        PICTURE | {"token_type_ids": (PICTURE["input_ids"] == 199).long()},
    ),
    "PaliGemmaForConditionalGeneration": (
        {
            "text_config": TEXT | {"head_dim": 32},
            "vision_config": VISION,
            "projection_dim": 128,
            "image_token_index": 199,
        },
        PICTURE,
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_logits(cli, name):
    (settings, inputs), kind = ARCHITECTURES[name], getattr(transformers, name)
    torch.manual_seed(0)
    config = kind.config_class(
        **{k: dict(v) if isinstance(v, dict) else v for k, v in settings.items()}
    )
    kind(config).bfloat16().save_pretrained("source")
    expected = kind.from_pretrained("source")(**inputs).logits
    for purpose, resident in (("inference", "palette"), ("distribution", "huffman")):
        cli("compress", "source", "--for", purpose, "-o", purpose)
        model = unweight.from_pretrained(purpose, resident, exact=True)
        assert type(model) is kind
        assert any(map(packed_of, model.parameters()))
        assert_same_bits(model(**inputs).logits, expected)
    fused = unweight.from_pretrained("inference")
    assert (fused(**inputs).logits - expected).norm() <= 0.03 * expected.norm()

    fused.save_pretrained("saved")
    assert_same_bits(kind.from_pretrained("saved")(**inputs).logits, expected)
    assert_same_bits(unweight.decompress_model(fused)(**inputs).logits, expected)
