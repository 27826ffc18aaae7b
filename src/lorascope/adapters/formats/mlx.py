"""mlx-lm's format. Its config has PEFT's file name, and its factors are transposed."""

from pathlib import Path

from lorascope.adapters.adapter import Adapter
from lorascope.adapters.file_names import CONFIG_NAME, MLX_WEIGHTS_NAME
from lorascope.adapters.format import AdapterFormat
from lorascope.adapters.formats.peft_config import AdapterConfig, read_config_values
from lorascope.adapters.formats.peft_reading import PREFIX, build_adapter
from lorascope.adapters.formats.tensor_files import read_tensors
from lorascope.errors import LorascopeError

PEFT_FACTOR_NAMES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


class MlxFormat(AdapterFormat):
    name = "mlx"
    file_patterns = (CONFIG_NAME, MLX_WEIGHTS_NAME)

    def matches_source(self, path: Path) -> bool:
        config = path.with_name(CONFIG_NAME)
        return path.suffix == ".safetensors" and config.is_file() and "lora_parameters" in read_config_values(config)

    def read_adapter(self, path: Path) -> Adapter:
        values = read_config_values(path.with_name(CONFIG_NAME))
        tensors = {}
        try:
            rank = values["lora_parameters"]["rank"]
            alpha = float(values["lora_parameters"]["scale"]) * int(rank)
            for key, tensor in read_tensors(path).items():
                module, _, factor = key.rpartition(".")
                tensors[f"{PREFIX}{module}.{PEFT_FACTOR_NAMES[factor]}"] = tensor.t()
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise LorascopeError(f"The mlx-lm adapter is not plain LoRA (at {error}); train it as 'lora'.") from error
        settings = {"r": rank, "lora_alpha": alpha, "base_model_name_or_path": values.get("model")}
        config = AdapterConfig.parse(settings | {"task_type": "CAUSAL_LM"}, "the mlx-lm config")
        return build_adapter(config, tensors, path)
