import peft
import pytest
import tiny
import torch
import transformers
from PIL import Image

from lorascope import Compute, LorascopeError, read_adapter, write_adapter
from lorascope.data import read_image_set
from lorascope.models.tasks.image_classification import VisionModel
from lorascope.settings import CLONE_CONFIG, ImageTrainingConfig
from lorascope.training.images import train_on_images
from lorascope.training.ridge import fit_ridge


@torch.no_grad()
def compute_stock_logits(base, adapter, images, model_class=transformers.AutoModelForImageClassification):
    network = peft.PeftModel.from_pretrained(model_class.from_pretrained(base, num_labels=4), str(adapter)).eval()
    pixels = transformers.AutoImageProcessor.from_pretrained(base)([Image.open(p) for p in images], return_tensors="pt")
    return network(**pixels).logits


@pytest.mark.parametrize("model_type", ["vit", "vit_mae", "dinov2", "deit"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_trained_adapter_matches_stock_peft(model_type, precision, tolerance, data, tmp_path):
    base = tiny.save_vision_model(tmp_path / "base", model_type)
    images = read_image_set(data / "train").value
    model = VisionModel(base, compute=Compute(precision=precision))
    adapter, _ = train_on_images(model, images, CLONE_CONFIG.copy_with(epochs=3, targets=("q", "v", "ff")))
    write_adapter(adapter, tmp_path / "adapter")
    model = model.with_adapter(read_adapter(tmp_path / "adapter"))
    special = [transformers.ViTForImageClassification] if model_type == "vit_mae" else []
    expected = compute_stock_logits(base, tmp_path / "adapter", images.pictures, *special)
    assert (model.compute_logits(images.pictures) - expected).norm() / expected.norm() < tolerance
    assert model.classes == tuple(tiny.COLOURS)


@pytest.mark.parametrize(
    "config", [ImageTrainingConfig(), CLONE_CONFIG.copy_with(epochs=8)], ids=["default", "the paper's"]
)
def test_training_configs_learn_and_update_factors(config, vit, data):
    model = VisionModel(vit)
    test = read_image_set(data / "test").value
    adapter, _ = train_on_images(model, read_image_set(data / "train").value, config)
    model = model.with_adapter(adapter)
    assert (model.compute_logits(test.pictures).argmax(1) == torch.tensor(test.labels)).float().mean() >= 0.95
    assert not adapter.changes_only_the_head


def test_feature_cache_distinguishes_adapters_and_contents(vit, victim, data, tmp_path, monkeypatch):
    model = VisionModel(vit)
    (first, *_, last) = read_image_set(data / "test").value.pictures
    file = tmp_path / "image.png"
    features = []
    for adapter, source in ((None, first), (None, last), (read_adapter(victim), last)):
        file.write_bytes(source.read_bytes())
        model = model.with_adapter(adapter)
        features.append(model.compute_features([file], cache=True))
        torch.testing.assert_close(features[-1], model.compute_features([file]), atol=0.05, rtol=0)
    assert not torch.equal(features[1], features[2])
    monkeypatch.setattr(VisionModel, "forward_features", None)
    assert torch.equal(model.compute_features([last], cache=True), features[2])


def test_adapter_without_head_is_refused(vit, victim, data):
    model = VisionModel(vit)
    model = model.with_adapter(read_adapter(victim).without("head"))
    with pytest.raises(LorascopeError, match="would be random"):
        model.compute_logits(read_image_set(data / "test").value.pictures)


@pytest.mark.parametrize("count", [12, 60])
def test_ridge_recovers_linear_map_only_when_determined(count):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(count, 20, generator=generator)
    expected_weight = torch.randn(3, 20, generator=generator)
    weight, bias, held_out = fit_ridge(features, features @ expected_weight.T + 2)
    is_determined = count > 21
    assert (
        torch.allclose(weight, expected_weight, atol=1e-3)
        == torch.allclose(bias, torch.tensor(2.0), atol=1e-3)
        == is_determined
    )
    assert torch.allclose(held_out, features @ expected_weight.T + 2, atol=0.01) == is_determined
