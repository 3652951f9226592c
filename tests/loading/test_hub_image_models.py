"""Image classifiers from the Hub. The truth is their own processor on Pillow images."""

from importlib import import_module

import pytest
import torch
import transformers
from torch.testing import assert_close
from torchvision.transforms.functional import to_pil_image

import bench
from bench.images.models import build_image_model
from bench.loading.hub_image_models import load_hub_model

PROCESSORS = {
    "bicubic with a crop": lambda: transformers.ConvNextImageProcessor(
        size={"shortest_edge": 8}, crop_pct=0.7
    ),
    "blue first": lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 10}, crop_size=8),
}


def pictures():
    return torch.randint(256, (6, 3, 12, 18), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", PROCESSORS)
def test_colour_images_go_through_the_models_own_processor(kind, dtype, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=8, patch_size=4, initializer_range=0.3, **sizes)
    network = transformers.ViTForImageClassification(config).eval().to(dtype)
    network.save_pretrained(tmp_path)
    processor = PROCESSORS[kind]()
    processor.save_pretrained(tmp_path)
    x = pictures()
    expected = network(**processor([to_pil_image(each) for each in x], return_tensors="pt")).logits

    model = load_hub_model(str(tmp_path))[0]
    if kind == "bicubic with a crop" and transformers.__version__.startswith("4."):
        # There the processor with a gradient crops these images a pixel apart from the default one.
        with pytest.raises(bench.BenchError, match="Upgrade to transformers 5"):
            model(x / 255)
        return
    assert_close(model(x / 255), expected)
    result = bench.evaluate(model, x, expected.argmax(1), eps=0.5, attacks=["pgd-10"])
    assert (result.natural, result.attacks["pgd-10"]) == (1, 0)
    assert "in float32" in result.model_called and f"torch.{result.precision}" == str(dtype)


def test_a_timm_model_gets_timms_preprocessing(tmp_path):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.8, "mean": (0.1, 0.5, 0.9)}
    network = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=settings).eval()
    import_module("timm.models._hub").save_for_hf(network, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack([transform(to_pil_image(each)) for each in pictures()]))

    x = (pictures() / 255).requires_grad_()
    logits = load_hub_model(str(tmp_path))[0](x)
    assert_close(logits, expected)
    assert torch.autograd.grad(logits[:, 0].sum(), x)[0].any()
    assert build_image_model(str(tmp_path), (3, 12, 18), 5).classes == 5
