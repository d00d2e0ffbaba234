"""analyze agrees with closed forms on real architectures."""

import pytest
import torch

import torch_ext
from tests.torchscript import HAS_TORCHSCRIPT

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore", "error:myext")
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 8}


def count_decoder(config, tokens, device, **options):
    """Without the rotary embedding, whose small product some releases of transformers write as a matmul."""
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
        report = torch_ext.analyze(model, torch.arange(tokens)[None] % config.vocab_size)
    return report.flops - report.flops_by_module["model.rotary_emb"]


def decoder(config, tokens, feed_forward):
    width, key_share = config.hidden_size, config.num_key_value_heads / config.num_attention_heads
    projections = 2 * width * width + 2 * width * int(width * key_share)
    layer = projections + 2 * tokens * width + feed_forward
    return tokens * (config.num_hidden_layers * layer + width * config.vocab_size)


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention"])
def test_llama_with_grouped_queries(attention):
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=2, vocab_size=100)
    assert count_decoder(config, 24, "cpu", attn_implementation=attention) == decoder(config, 24, 3 * 64 * 96)


def test_llama_7b_on_the_meta_device():
    config = transformers.LlamaConfig()
    assert (
        count_decoder(config, 4096, "meta") == decoder(config, 4096, 3 * 4096 * 11008) == 31_460_635_443_200
    )


@pytest.mark.parametrize(
    ("experts", "device"),
    [("eager", "cpu"), ("batched_mm", "cpu"), ("grouped_mm", "cpu"), ("grouped_mm", "meta")],
)
def test_mixture_of_experts(experts, device):
    config = transformers.MixtralConfig(
        **SMALL, num_key_value_heads=2, vocab_size=100, num_local_experts=8, num_experts_per_tok=2
    )
    router_and_two_experts = 64 * 8 + 2 * 3 * 64 * 96
    flops = count_decoder(config, 24, device, experts_implementation=experts)
    assert flops == decoder(config, 24, router_and_two_experts)


def test_the_table_of_llama_7b_fits_a_screen():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
        report = torch_ext.analyze(model, torch.arange(16)[None])
    assert report.parameters == 6_738_415_616
    assert len(str(report).splitlines()) <= 20
    assert "model.layers.{0-31} (x32, each)" in str(report)


def test_vit_base():
    with torch.device("meta"):
        model = transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False)
        report = torch_ext.analyze(model, torch.ones(1, 3, 224, 224))
    tokens, width = 14 * 14 + 1, 768
    layer, norm = tokens * (12 * width * width + 2 * tokens * width), 5 * tokens * width
    assert report.flops == 14 * 14 * 3 * 16 * 16 * width + 12 * (layer + 2 * norm) + norm


@pytest.mark.parametrize(("training", "norm"), [(False, 2), (True, 5)])
def test_resnet_18(training, norm):
    widths = [64, 128, 256, 512]
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=widths, num_labels=10)
    model, images = (
        transformers.ResNetForImageClassification(config).train(training),
        torch.ones(1, 3, 64, 64),
    )

    def convolution(side, inputs, outputs, kernel):
        return side * side * outputs * (inputs * kernel * kernel + norm)

    expected = convolution(32, 3, 64, 7) + 2 * 2 * 512 + 512 * 10
    for side, inputs, width in zip([16, 8, 4, 2], [64, *widths], widths, strict=False):
        expected += convolution(side, inputs, width, 3) + 3 * convolution(side, width, width, 3)
        expected += convolution(side, inputs, width, 1) if inputs != width else 0
    model.config.return_dict = False
    assert torch_ext.analyze(model, images).flops == expected
    if HAS_TORCHSCRIPT:
        from fvcore.nn import FlopCountAnalysis

        assert FlopCountAnalysis(model, images).total() == expected
