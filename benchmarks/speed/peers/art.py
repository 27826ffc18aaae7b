"""KnockoffNets in the Adversarial Robustness Toolbox, on soft labels, with a PEFT clone."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from art.attacks.extraction import KnockoffNets
from art.estimators.classification import BlackBoxClassifier, PyTorchClassifier
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageClassification, set_seed

from benchmarks.speed import VIT
from benchmarks.speed.peers.transformers import create_pixel_loader


class LogitsModule(torch.nn.Module):
    """ART expects a module from pixels to logits."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixel_values=pixels, interpolate_pos_encoding=True).logits


def compute_soft_cross_entropy(logits, targets):
    """ART reduces targets to their top class if it is given torch's own CrossEntropyLoss."""
    return F.cross_entropy(logits, targets.float())


def prepare_knockoff(config, paths, responses, test_paths, side):
    set_seed(0)
    class_count = len(responses[0])
    shape = 3, side, side
    lora = LoraConfig(
        r=config["rank"],
        lora_alpha=config["alpha"],
        target_modules=["q_proj", "v_proj"],
        modules_to_save=["classifier"],
    )
    base = AutoModelForImageClassification.from_pretrained(VIT, num_labels=class_count)
    torch.nn.init.normal_(base.classifier.weight, std=0.002)  # As lorascope's head, which a few steps can outweigh.
    model = get_peft_model(base, lora)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    start = copy.deepcopy(trained)
    load_pixels = create_pixel_loader(side)

    def clone_victim():
        set_seed(0)
        model.load_state_dict(start, strict=False)
        pool = load_pixels(paths).numpy()
        recorded = {image.tobytes(): response for image, response in zip(pool, responses, strict=True)}
        victim = BlackBoxClassifier(lambda batch: np.array([recorded[x.tobytes()] for x in batch]), shape, class_count)
        optimizer = torch.optim.Adam(trained.values(), config["learning_rate"], fused=True)
        clone = PyTorchClassifier(
            LogitsModule(model), compute_soft_cross_entropy, shape, class_count, optimizer, device_type="cpu"
        )
        sizes = {"batch_size_fit": config["batch_size"], "batch_size_query": len(pool), "nb_stolen": len(pool)}
        attack = KnockoffNets(victim, **sizes, nb_epochs=config["epochs"], use_probability=True, verbose=False)
        attack.extract(pool, thieved_classifier=clone)
        return lambda: clone.predict(load_pixels(test_paths).numpy(), batch_size=32).argmax(1).tolist()

    return clone_victim
