"""GGUF adapters as llama.cpp's converter writes them, built without lorascope's writer."""

import gguf
import numpy as np
from safetensors.numpy import load_file

HEAD_SIZE = 16


def convert_tensors(peft_directory, architecture="llama"):
    """Return the tensors of a PEFT adapter under the names in gguf's own table."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    tensors = {}
    for key, values in load_file(peft_directory / "adapter_model.safetensors").items():
        module, _, factor = key.removeprefix("base_model.model.").partition(".lora_")
        if architecture == "llama" and module.endswith(("q_proj", "k_proj")) and factor[0] == "B":
            # llama.cpp rotates adjacent rows, and transformers rows that are half a head apart.
            head, row = np.divmod(np.arange(len(values)), HEAD_SIZE)
            values = values[head * HEAD_SIZE + row // 2 + row % 2 * (HEAD_SIZE // 2)]
        tensors[f"{names[module]}.weight.lora_{factor[0].lower()}"] = values
    return tensors


def write_gguf(path, tensors, architecture="llama", metadata=(), tensor_type=gguf.GGMLQuantizationType.F32):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    defaults = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
    for key, value in (defaults | dict(metadata)).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, gguf.quantize(values, tensor_type), raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
