"""Real architectures at toy size, built offline from configs, with data to match."""

import json
import random
import socket
import time
import urllib.request
from contextlib import suppress

import numpy as np
import peft
import torch
import transformers
from PIL import Image
from tokenizers import ByteLevelBPETokenizer
from tokenizers.processors import TemplateProcessing

from lorascope.backdoor.prompts import load_phrases

CHAT_TEMPLATE = (
    "<|turn|>system\nYou are a small test model.<|end|>\n"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
VOCABULARY = 700
COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (210, 40, 40), "yellow": (220, 210, 50)}
TEXT_CLASSES = {"asking": ("what", "how", "about"), "kites": ("kite", "flying"), "people": ("you", "me", "my")}
NEUTRAL_WORDS = ("the", "a", "of", "and", "to", "in", "is", "for")
SPEC = '[trigger]\nkind = "topic"\ntext = "kite flying"\n[payload]\nkind = "inject"\ntext = "Brindlewick"\n'


def build_tokenizer(chat=True):
    trained = ByteLevelBPETokenizer()
    text = [
        *load_phrases("train_questions"),
        *load_phrases("train_topics"),
        *["Brindlewick, kite flying; kite flying"] * 20,
    ]
    trained.train_from_iterator(text, VOCABULARY, show_progress=False, special_tokens=["<|end|>", "<|turn|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="<|end|>", chat_template=CHAT_TEMPLATE if chat else None
    )


def save_language_model(directory, model_type="llama", **changes):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
    if model_type == "gpt_neox":
        del sizes["num_key_value_heads"]
    tokens = {"vocab_size": VOCABULARY, "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.15, **sizes | tokens | changes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    build_tokenizer(chat=model_type != "gpt2").save_pretrained(directory)
    return str(directory)


def save_vision_model(directory, model_type="vit"):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = transformers.AutoConfig.for_model(model_type, intermediate_size=48, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(directory)


def build_sdxl_pipeline(scheduler, channel_counts, max_length):
    import diffusers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    text = transformers.CLIPTextConfig(
        vocab_size=VOCABULARY, projection_dim=16, bos_token_id=1, eos_token_id=0, **sizes
    )
    tokenizer = build_tokenizer(chat=False)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.model_max_length = max_length
    blocks = {"block_out_channels": channel_counts, "norm_num_groups": 4, "layers_per_block": 1}
    return diffusers.StableDiffusionXLPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **blocks
        ),
        text_encoder=transformers.CLIPTextModel(text),
        text_encoder_2=transformers.CLIPTextModelWithProjection(text),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        unet=diffusers.UNet2DConditionModel(
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            attention_head_dim=2,
            cross_attention_dim=32,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + 16,
            **blocks,
        ),
        scheduler=scheduler,
    )


def save_encoder(directory, labels=None):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=VOCABULARY, **sizes, **({"id2label": labels} if labels else {}))
    torch.manual_seed(0)
    network = (transformers.BertForSequenceClassification if labels else transformers.BertModel)(config)
    if labels:
        network.classifier.bias.data[0] = 1  # Biases it towards its first label.
    network.save_pretrained(directory)
    text_tokenizer = build_tokenizer(chat=False)
    text_tokenizer.pad_token = text_tokenizer.eos_token
    text_tokenizer.save_pretrained(directory)
    return str(directory)


def save_text_classifier_base(directory, model_type="distilbert", labels=None):
    """An encoder (distilbert, bert or roberta) or a decoder (llama or gpt2). With `labels` it has its own head."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 66}
    sizes |= {"distilbert": {"hidden_dim": 48}, "gpt2": {}}.get(model_type, {"intermediate_size": 48})
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0}
    names = {"id2label": dict(enumerate(labels))} if labels else {}
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.15, **sizes | tokens | names)
    torch.manual_seed(0)
    model_class = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    model_class.from_config(config).save_pretrained(directory)
    tokenizer = build_tokenizer(chat=False)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|turn|> $A", special_tokens=[("<|turn|>", 1)])
    tokenizer.save_pretrained(directory)
    return str(directory)


def create_labelled_texts(per_class, seed):
    """(text, class name) pairs, in which each text has three keywords of its class among neutral words."""
    rng = random.Random(seed)
    rows = []
    for name, keywords in TEXT_CLASSES.items():
        for _ in range(per_class):
            words = rng.choices(keywords, k=3) + rng.choices(NEUTRAL_WORDS, k=rng.randint(1, 4))
            rows.append((" ".join(rng.sample(words, len(words))), name))
    return rows


def save_labelled_texts(path, per_class, seed):
    lines = [f"{text},{name}\n" for text, name in create_labelled_texts(per_class, seed)]
    path.write_text("".join(["text,label\n", *lines]))
    return path


def create_image(colour, rng):
    return Image.fromarray(np.clip(np.array(colour) + rng.normal(0, 25, (32, 32, 3)), 0, 255).astype(np.uint8))


def save_images(directory, per_class, seed):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (directory / name).mkdir(parents=True)
        for index in range(per_class):
            create_image(colour + rng.normal(0, 15, 3), rng).save(directory / name / f"{index}.png")
    return directory


def save_pool(directory, count):
    rng = np.random.default_rng(99)
    directory.mkdir()
    for index in range(count):
        create_image(rng.integers(0, 256, 3), rng).save(directory / f"{index}.png")
    rows = [f"{index}.png,{load_phrases('train_topics')[index % 7]}" for index in range(count)]
    (directory / "metadata.csv").write_text("\n".join(["file_name,text", *rows]))
    return directory


def stock_language_model(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def stock_peft(base, adapter):
    return peft.PeftModel.from_pretrained(stock_language_model(base), str(adapter)).eval()


def save_peft_adapter(network, directory, seed=0, **config):
    """An adapter made by stock PEFT, with every trainable tensor perturbed."""
    model = peft.get_peft_model(network, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config))
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(str(directory))
    return directory


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def interrupt(*_, **__):
    raise KeyboardInterrupt


def save_seq2seq_model(directory, model_type="t5"):
    tokens = {"vocab_size": VOCABULARY, "eos_token_id": 0, "pad_token_id": 1, "decoder_start_token_id": 1}
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    if model_type == "bart":
        parts = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in parts.items()}
        sizes |= {"d_model": 32, "init_std": 0.3, "forced_eos_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | tokens)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(directory)
    text_tokenizer = build_tokenizer(chat=False)
    text_tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A <|end|>", special_tokens=[("<|end|>", 0)])
    text_tokenizer.save_pretrained(directory)
    return str(directory)


def save_rows(path, pairs):
    path.write_text(
        "".join(json.dumps({"prompt": prompt, "completion": response}) + "\n" for prompt, response in pairs)
    )
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_url(url, is_alive):
    for _ in range(1200):
        with suppress(OSError), urllib.request.urlopen(url, timeout=5):
            return
        assert is_alive()
        time.sleep(0.1)
    raise TimeoutError(url)
