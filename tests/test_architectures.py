"""Architectures from timm and transformers, small and with random weights, under `strict` against eager."""

import pytest
import timm
import torch
import transformers
from torch.utils import _pytree as pytree

IN_CI = ("llama",)


def image(size=64):
    return torch.randn(2, 3, size, size)


def tokens(length=11):
    return torch.randint(3, 90, (2, length))


def text():
    mask = torch.ones(2, 11, dtype=torch.int64)
    mask[1, 8:] = 0
    return {"input_ids": tokens(), "attention_mask": mask}


def translation():
    return text() | {"decoder_input_ids": tokens(5)}


def pixels():
    return {"pixel_values": image()}


def from_timm(name, **settings):
    return lambda: (timm.create_model(name, num_classes=10, **settings), {"x": image(settings.get("img_size", 64))})


def from_timm_class(name, size=64, **settings):
    return lambda: (getattr(timm.models, name)(num_classes=10, **settings), {"x": image(size)})


def from_transformers(name, inputs, backbone=None, **settings):
    def build():
        kind = getattr(transformers, name)
        stages = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "layer_type": "basic"}
        extra = {"backbone_config": transformers.ResNetConfig(**stages, out_indices=backbone)} if backbone else {}
        return kind(kind.config_class(**settings, **extra)), inputs()

    return build


LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = LAYERS | {"vocab_size": 99}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
VISION = LAYERS | {"image_size": 64, "patch_size": 16}
TWO_STACKS = {"d_model": 32} | {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
WAVES = LAYERS | {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 16}

ARCHITECTURES = {
    "swin": from_timm_class(
        "SwinTransformer", img_size=64, embed_dim=16, depths=(2, 2), num_heads=(2, 4), window_size=4
    ),
    "convnext": from_timm("convnextv2_atto", depths=(1, 1, 1, 1)),
    "efficientnet": from_timm("test_efficientnet"),
    "densenet": from_timm_class("DenseNet", growth_rate=8, block_config=(2, 3)),
    "inception": from_timm("inception_next_atto", depths=(1, 1, 1, 1)),
    "nfnet": from_timm("test_nfnet"),
    "mixer": from_timm_class("MlpMixer", img_size=64, num_blocks=2, embed_dim=32),
    "xcit": from_timm_class("Xcit", img_size=64, embed_dim=32, depth=1, num_heads=4, cls_attn_layers=1),
    "regnet": from_transformers(
        "RegNetModel", pixels, embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], groups_width=8
    ),
    "mobilevit": from_transformers(
        "MobileViTModel", pixels, image_size=64, hidden_sizes=[16] * 3, neck_hidden_sizes=[8] * 6 + [32]
    ),
    "segformer": from_transformers(
        "SegformerForSemanticSegmentation",
        pixels,
        num_encoder_blocks=2,
        depths=[1, 1],
        hidden_sizes=[8, 16],
        decoder_hidden_size=16,
    ),
    "upernet": from_transformers(
        "UperNetForSemanticSegmentation", pixels, backbone=[1, 2, 3, 4], hidden_size=16, use_auxiliary_head=False
    ),
    "dpt": from_transformers(
        "DPTForDepthEstimation",
        pixels,
        **VISION,
        backbone_out_indices=[0, 1],
        neck_hidden_sizes=[8, 16],
        reassemble_factors=[2, 0.5],
        fusion_hidden_size=16,
    ),
    "dinov2": from_transformers("Dinov2Model", lambda: {"pixel_values": image(96)}, **VISION),
    "llama": from_transformers("LlamaForCausalLM", text, **DECODER),
    "qwen2": from_transformers("Qwen2ForCausalLM", text, **DECODER),
    "gemma2": from_transformers("Gemma2ForCausalLM", text, **DECODER, sliding_window=4),
    "mixtral": from_transformers("MixtralForCausalLM", text, **DECODER, num_local_experts=4),
    "gpt-neox": from_transformers("GPTNeoXForCausalLM", text, **TEXT, use_cache=False),
    "bloom": from_transformers("BloomForCausalLM", text, vocab_size=99, hidden_size=32, use_cache=False),
    "mamba": from_transformers("MambaForCausalLM", text, **TEXT, state_size=4, use_cache=False),
    "roberta": from_transformers("RobertaForMaskedLM", text, **TEXT),
    "deberta-v2": from_transformers(
        "DebertaV2Model", text, **TEXT, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
    ),
    "albert": from_transformers("AlbertModel", text, **TEXT, embedding_size=16),
    "mpnet": from_transformers("MPNetModel", text, **TEXT),
    "modernbert": from_transformers("ModernBertModel", text, **TEXT, pad_token_id=0, local_attention=4),
    "t5": from_transformers(
        "T5ForConditionalGeneration", translation, vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=2
    ),
    "bart": from_transformers("BartForConditionalGeneration", translation, **TWO_STACKS, vocab_size=99),
    "whisper": from_transformers(
        "WhisperForConditionalGeneration",
        lambda: {"input_features": torch.randn(2, 80, 40), "decoder_input_ids": tokens(5)},
        **TWO_STACKS,
        max_source_positions=20,
    ),
    "wav2vec2": from_transformers("Wav2Vec2ForCTC", lambda: {"input_values": torch.randn(2, 400)}, **WAVES),
    "wavlm": from_transformers("WavLMModel", lambda: {"input_values": torch.randn(2, 400)}, **WAVES),
    "detr": from_transformers("DetrForObjectDetection", pixels, backbone=[4], **TWO_STACKS, num_queries=7),
    "deformable-detr": from_transformers(
        "DeformableDetrModel", pixels, backbone=[2, 3], **TWO_STACKS, num_queries=7, num_feature_levels=2
    ),
    "yolos": from_transformers("YolosForObjectDetection", pixels, **LAYERS, image_size=[96, 80]),
    "clip": from_transformers(
        "CLIPModel", lambda: text() | pixels(), text_config=TEXT | {"eos_token_id": 2}, vision_config=VISION
    ),
}


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.models) for name in ARCHITECTURES]
)
@torch.no_grad()
def test_architecture(name):
    model, inputs = ARCHITECTURES[name]()
    expected = model.eval()(**inputs)
    torch._dynamo.utils.counters.clear()
    actual = torch.compile(model, backend="stepwell", options={"strict": True})(**inputs)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    for got, want in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if isinstance(want, torch.Tensor):
            scale = want[want.isfinite()].abs().max().item()
            torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * scale)
