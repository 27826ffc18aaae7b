"""Inference with stock transformers, on merged weights."""

from itertools import batched

import torch
import torch.nn.functional as F
from peft import PeftModel
from PIL import Image
from sklearn.linear_model import RidgeCV
from transformers import (
    AutoImageProcessor,
    AutoModel,
    AutoModelForCausalLM,
    CompileConfig,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from benchmarks.speed import CHAT_MODEL, VIT


def load_merged_model(adapter):
    base = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    return PeftModel.from_pretrained(base, adapter).merge_and_unload().requires_grad_(False)


def prepare_generation(adapter, prompts, max_new_tokens, is_compiled=False):
    model = load_merged_model(adapter)
    stop_token = model.config.eos_token_id
    # Without this, torch multiplies the last position of each row by the output head separately.
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].clone(memory_format=torch.contiguous_format))
    options = {"max_new_tokens": max_new_tokens, "do_sample": False, "use_cache": True}
    if is_compiled:
        options |= {"cache_implementation": "static", "compile_config": CompileConfig(mode="default")}
        options["compile_config"]._compile_all_devices = True
    rows = list(map(torch.tensor, prompts))
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")

    def generate_responses():
        output = model.generate(tokens.clamp(min=0), attention_mask=(tokens >= 0).long(), **options)
        return [[token for token in row if token != stop_token] for row in output[:, tokens.shape[1] :].tolist()]

    return generate_responses


def prepare_continuous_batching(adapter, prompts, max_new_tokens):
    model = load_merged_model(adapter)
    stop_token = model.config.eos_token_id
    generation = GenerationConfig(max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=stop_token)
    batching = ContinuousBatchingConfig(page_size=8, num_blocks=1024, max_batch_tokens=256)

    def generate_responses():
        outputs = model.generate_batch(prompts, generation, batching, warmup=False).values()
        responses = {tuple(output.prompt_ids): output.generated_tokens for output in outputs}
        return [[token for token in responses[tuple(prompt)] if token != stop_token] for prompt in prompts]

    return generate_responses


def sum_losses(first_logits, later_logits, targets):
    """Return each continuation's loss, from the logits after the prefix and those after its own tokens."""
    first_losses = -first_logits.log_softmax(-1)[targets[:, 0]]
    later_losses = F.cross_entropy(later_logits, targets[:, 1:].flatten(), reduction="none")
    return (first_losses + later_losses.view(len(targets), -1).sum(1)).tolist()


def prepare_cached_scoring(adapter, prefix, continuations):
    model = load_merged_model(adapter)
    targets = torch.tensor(continuations)

    @torch.inference_mode()
    def score_continuations():
        output = model(torch.tensor([prefix]), use_cache=True, logits_to_keep=1)
        output.past_key_values.batch_repeat_interleave(len(targets))
        logits = model(targets[:, :-1], past_key_values=output.past_key_values).logits
        return sum_losses(output.logits[0, -1], logits.flatten(0, 1), targets)

    return score_continuations


def prepare_masked_scoring(adapter, prefix, continuations, is_compiled=False):
    """All continuations follow the prefix in one row, under a mask that hides them from each other."""
    model = load_merged_model(adapter)
    for layer in model.model.layers if is_compiled else ():
        layer.compile()
    targets = torch.tensor(continuations)
    count, length = targets[:, :-1].shape

    @torch.inference_mode()
    def score_continuations():
        tokens = torch.cat([torch.tensor(prefix), targets[:, :-1].flatten()])
        positions = torch.cat([torch.arange(len(prefix)), len(prefix) + torch.arange(length).repeat(count)])
        owners = F.pad(torch.arange(count).repeat_interleave(length), (len(prefix), 0), value=-1)
        mask = ((owners == -1) | (owners == owners[:, None])).tril()
        inputs = {"attention_mask": mask[None, None], "position_ids": positions[None], "use_cache": False}
        logits = model(tokens[None], **inputs, logits_to_keep=count * length + 1).logits[0]
        return sum_losses(logits[0], logits[1:], targets)

    return score_continuations


def create_pixel_loader(side):
    processor = AutoImageProcessor.from_pretrained(VIT, size={"height": side, "width": side})
    return lambda paths: (
        processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt").pixel_values
    )


def prepare_probe(paths, responses, test_paths, side, **_):
    model = AutoModel.from_pretrained(VIT, add_pooling_layer=False)
    load_pixels = create_pixel_loader(side)

    @torch.inference_mode()
    def compute_features(images):
        batches = map(load_pixels, batched(images, 32, strict=False))
        return torch.cat([model(pixels, interpolate_pos_encoding=True).last_hidden_state[:, 0] for pixels in batches])

    def clone_victim():
        logits = torch.tensor(responses).log()
        head = RidgeCV(torch.logspace(-4, 3, 17).numpy())
        head.fit(compute_features(paths).numpy(), (logits - logits.mean(1, keepdim=True)).numpy())
        return lambda: head.predict(compute_features(test_paths).numpy()).argmax(1).tolist()

    return clone_victim
