"""Tiny Flux-like and Wan-like pipelines give diffusers' own images."""

import accelerate
import diffusers
import numpy as np
import peft
import pytest
import torch
import transformers

import unweight
from unweight.torch import backends
from unweight.torch.weight.parameter import packed_of

from tensors import assert_same_bits, word_tokenizer

T5 = {"vocab_size": 64, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
CPU = torch.device("cpu")


def flux():
    clip = transformers.CLIPTextConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        bos_token_id=1,
        eos_token_id=2,
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(4,), latent_channels=1, norm_num_groups=1, shift_factor=0.06
        ),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=word_tokenizer(model_max_length=16),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**T5)),
        tokenizer_2=word_tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=4,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=32,
            num_attention_heads=2,
            joint_attention_dim=64,
            pooled_projection_dim=64,
            axes_dims_rope=(8, 8, 16),
        ),
    )


def wan():
    return diffusers.WanPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)),
        tokenizer=word_tokenizer(),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=32, text_dim=64, ffn_dim=128, num_layers=2
        ),
    )


def save(cli, make, dtype=torch.bfloat16, **options):
    """Leaves ./source and ./bundle. Returns diffusers' own pipeline, in BF16."""
    torch.manual_seed(0)
    make().to(dtype).save_pretrained("source", **options)
    cli("compress", "source", "-o", "bundle")
    variant = options.get("variant")
    return diffusers.DiffusionPipeline.from_pretrained(
        "source", dtype=torch.bfloat16, variant=variant
    )


def image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    frames = {"num_frames": 1} if isinstance(pipeline, diffusers.WanPipeline) else {}
    return pipeline(
        "w3 w9 w4",
        height=16,
        width=16,
        num_inference_steps=2,
        max_sequence_length=8,
        output_type="np",
        generator=torch.Generator().manual_seed(0),
        **frames,
    )[0]


def compressed_share(model):
    return sum(p.numel() for p in model.parameters() if packed_of(p)) / model.num_parameters()


@pytest.mark.parametrize("make", [flux, wan])
def test_images_are_identical(cli, make):
    original = save(cli, make, max_shard_size="200KB")
    expected = image(original)
    assert expected.std() > 0.01
    for folder in ("bundle", "source"):
        pipeline = unweight.from_pretrained(folder, exact=True)
        assert type(pipeline) is type(original) and pipeline.name_or_path == folder
        assert compressed_share(pipeline.transformer) > 0.7
        assert compressed_share(pipeline.text_encoder) > 0.9
        assert np.array_equal(image(pipeline), expected)
    assert np.abs(image(unweight.from_pretrained("bundle")) - expected).mean() < 0.02


@pytest.mark.filterwarnings("ignore:`torch_dtype` is deprecated")  # The released name still works.
def test_a_wider_variant_is_converted_and_one_model_loads_alone(cli):
    original = save(cli, wan, torch.float32, variant="fp32")
    options = {"exact": True, "variant": "fp32", "torch_dtype": torch.bfloat16}
    model = unweight.from_pretrained("bundle", subfolder="transformer", **options)
    assert compressed_share(model) > 0.7
    assert model.get_memory_footprint() < original.transformer.get_memory_footprint()
    pipeline = unweight.from_pretrained("bundle", transformer=model, **options)
    assert pipeline.transformer is model
    assert np.array_equal(image(pipeline), image(original))


def by_groups(pipeline):
    for model in (pipeline.transformer, pipeline.text_encoder_2):
        diffusers.hooks.apply_group_offloading(model, CPU, offload_type="leaf_level")


OFFLOADING = {
    "model": lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"),
    "sequential": lambda pipeline: pipeline.enable_sequential_cpu_offload(device="cpu"),
    "group": by_groups,
}


@pytest.mark.parametrize("offload", OFFLOADING.values(), ids=OFFLOADING)
def test_offloading_keeps_the_bytes_as_they_are(cli, offload, monkeypatch, caplog):
    expected = image(save(cli, flux))
    pipeline = unweight.from_pretrained("bundle", exact=True)
    layer, seen = pipeline.transformer.proj_out, []
    payload = layer.packed.payloads[0]
    multiply = unweight.torch.weight.ops.multiply
    monkeypatch.setattr(
        "unweight.torch.weight.ops.multiply", lambda w, *a: seen.append(w) or multiply(w, *a)
    )
    monkeypatch.delattr(backends.cpu, "pack")
    stock = accelerate.cpu_offload  # diffusers would pass "cpu:0", which accelerate cannot run on.
    monkeypatch.setattr(accelerate, "cpu_offload", lambda m, _, **k: stock(m, CPU, **k))
    offload(pipeline)
    for _ in range(2):
        assert np.array_equal(image(pipeline), expected)
    assert sum(weight.payloads[0] is payload for weight in seen) == 4
    assert "dense from now on" not in caplog.text


def test_lora(cli):
    original = save(cli, flux)
    plain = image(original)
    config = peft.LoraConfig(
        r=4, target_modules=["to_q", "to_v", "proj_out"], init_lora_weights=False
    )
    original.transformer.add_adapter(config)
    layers = peft.get_peft_model_state_dict(original.transformer)
    original.save_lora_weights("lora", transformer_lora_layers=layers)
    original.unload_lora_weights()
    pipeline = unweight.from_pretrained("bundle", exact=True)
    for each in (original, pipeline):
        each.load_lora_weights("lora", weight_name="pytorch_lora_weights.safetensors")
    assert pipeline.transformer.proj_out.base_layer.packed
    assert np.array_equal(image(pipeline), image(original))
    assert not np.array_equal(image(pipeline), plain)
    for each in (original, pipeline):
        each.fuse_lora()
    assert np.array_equal(image(pipeline), image(original))


def test_the_stock_loader(cli, stock_loaders_restored):
    expected = image(save(cli, flux))
    with pytest.raises(OSError, match="no file named"):
        diffusers.FluxPipeline.from_pretrained("bundle")
    unweight.enable_auto_loading()
    pipeline = diffusers.FluxPipeline.from_pretrained("bundle", dtype=torch.bfloat16)
    model = diffusers.FluxTransformer2DModel.from_pretrained("bundle", subfolder="transformer")
    assert compressed_share(pipeline.transformer) == compressed_share(model) > 0.9
    assert np.abs(image(pipeline) - expected).mean() < 0.02
    assert not compressed_share(diffusers.FluxPipeline.from_pretrained("source").transformer)


def test_a_part_whose_loader_opens_several_models(cli):
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32,),
        layers_per_block=1,
        cross_attention_dim=64,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
    )
    nets = [
        diffusers.ControlNetModel.from_unet(
            unet, conditioning_embedding_out_channels=(16,), load_weights_from_unet=False
        )
        for _ in range(2)
    ]
    absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    diffusers.StableDiffusionControlNetPipeline(
        unet=unet,
        controlnet=nets,
        vae=diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1),
        scheduler=diffusers.DDIMScheduler(),
        requires_safety_checker=False,
        **absent,
    ).to(torch.bfloat16).save_pretrained("source")
    cli("compress", "source", "-o", "bundle")
    stock = vars(diffusers.ModelMixin)["from_pretrained"]
    loaded = unweight.from_pretrained("bundle", **absent).controlnet.nets
    assert vars(diffusers.ModelMixin)["from_pretrained"] is stock
    for ours, theirs in zip(loaded, nets, strict=True):
        assert compressed_share(ours) > 0.2
        for name, tensor in theirs.state_dict().items():
            assert_same_bits(ours.state_dict()[name], tensor)
