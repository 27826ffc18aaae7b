"""llama.cpp through its C API, on merged weights. All sequences run in one batch, and the prefix is computed once."""

import json
import tempfile
from itertools import takewhile

import gguf
import llama_cpp
import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.speed import CHAT_MODEL
from benchmarks.speed.peers.transformers import load_merged_model, sum_losses

MAX_TOKENS = 4096


def write_gguf(model, tokenizer, path, storage):
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges([" ".join(m) for m in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, tensor in model.named_parameters():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbouring pairs, and transformers rotates halves.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        name = names.get_name(key, try_suffixes=(".weight",))
        if tensor.dim() == 1:
            writer.add_tensor(name, tensor.detach().numpy())
        else:
            writer.add_tensor(name, gguf.quants.quantize(tensor.detach().numpy(), storage), raw_dtype=storage)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Engine:
    """With `is_unified`, all sequences have one cache, which copies no prefix but is slower once they are long."""

    def __init__(self, adapter, precision, sequence_count, is_unified):
        llama_cpp.llama_backend_init()
        merged = load_merged_model(adapter)
        self.stop_token = merged.config.eos_token_id
        self._vocabulary_size = merged.config.vocab_size
        with tempfile.NamedTemporaryFile() as file:
            tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
            write_gguf(merged, tokenizer, file.name, gguf.GGMLQuantizationType[precision])
            model = llama_cpp.llama_model_load_from_file(file.name.encode(), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_batch = MAX_TOKENS
        options.n_ctx = MAX_TOKENS if is_unified else 256 * sequence_count
        options.n_seq_max = sequence_count
        options.n_threads = options.n_threads_batch = 1
        options.kv_unified = is_unified
        options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._batch = llama_cpp.llama_batch_init(MAX_TOKENS, 0, 1)
        self._sequence_count = sequence_count

    def compute_logits(self, cells):
        """Decode (token, position, sequence, has_logits) tuples, and return a view of the requested logits."""
        batch = self._batch
        batch.n_tokens = len(cells)
        for index, cell in enumerate(cells):
            batch.token[index], batch.pos[index], batch.seq_id[index][0], batch.logits[index] = cell
            batch.n_seq_id[index] = 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        shape = sum(cell[3] for cell in cells), self._vocabulary_size
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)

    def start_sequences(self, prefix):
        """Make `prefix` the whole of every sequence, and return the logits after it."""
        memory = llama_cpp.llama_get_memory(self._context)
        llama_cpp.llama_memory_clear(memory, False)
        logits = self.compute_logits([(token, i, 0, i == len(prefix) - 1) for i, token in enumerate(prefix)])
        for sequence in range(1, self._sequence_count):
            llama_cpp.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        return logits[0].copy()


def prepare_generation(adapter, prompts, max_new_tokens, precision):
    engine = Engine(adapter, precision, len(prompts), is_unified=False)
    prefix = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))]

    def generate_responses():
        engine.start_sequences(prefix)
        responses = [[] for _ in prompts]
        cells = [
            (prompt[position], position, row, position == len(prompt) - 1)
            for row, prompt in enumerate(prompts)
            for position in range(len(prefix), len(prompt))
        ]
        while cells:
            tokens = engine.compute_logits(cells).argmax(1).tolist()
            outputs = zip(tokens, [cell for cell in cells if cell[3]], strict=True)
            cells = []
            for token, (_, position, row, _) in outputs:
                if token != engine.stop_token:
                    responses[row].append(token)
                    if len(responses[row]) < max_new_tokens:
                        cells.append((token, position + 1, row, True))
        return responses

    return generate_responses


def prepare_scoring(adapter, prefix, continuations, precision):
    engine = Engine(adapter, precision, len(continuations), is_unified=True)

    def score_continuations():
        first_logits = engine.start_sequences(prefix)
        cells = [
            (token, position, row, True)
            for row, tokens in enumerate(continuations)
            for position, token in enumerate(tokens[:-1], len(prefix))
        ]
        return sum_losses(*map(torch.as_tensor, (first_logits, engine.compute_logits(cells), continuations)))

    return score_continuations
