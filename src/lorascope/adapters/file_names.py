"""The names of the files in an adapter's directory."""

CONFIG_NAME = "adapter_config.json"
CLASSES_NAME = "classes.json"
ADDED_TOKENS_NAME = "added_tokens.json"
MLX_WEIGHTS_NAME = "adapters.safetensors"
# In the order that loaders try them.
WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin", MLX_WEIGHTS_NAME)
MAX_TOKENIZER_BYTES = 256 << 20
