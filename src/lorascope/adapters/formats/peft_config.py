"""adapter_config.json, read as data. Its regular expressions are untrusted, so they run under a timeout."""

import math
import time
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import regex
from pydantic import ConfigDict, Field, PrivateAttr, model_validator

from lorascope.adapters.names import PARAMETER_ORDER, get_layer_index, get_module_role
from lorascope.errors import LorascopeError
from lorascope.runtime.files import read_json
from lorascope.settings import Settings

MAX_CONFIG_BYTES = 16 << 20
MAX_PATTERN_LENGTH = 4096
MAX_REPEATS = 10_000
REGEX_TIMEOUT_SECONDS = 5.0
# Each makes the adapter something other than an additive update of a named layer.
UNSUPPORTED_FEATURES = {
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "lora_ga_config": "LoRA-GA",
    "megatron_config": "Megatron layers",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "BD-LoRA",
    "use_qalora": "QA-LoRA",
}
# The only embedding that PEFT ties to a head.
TIED_EMBEDDING = "embed_tokens"
BASE_PRESERVING_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")

type TokenIds = tuple[Annotated[int, Field(ge=0, lt=1 << 31)], ...]


class AdapterConfig(Settings):
    model_config = ConfigDict(extra="allow")

    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    r: int = Field(8, ge=1)
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    bias: str = "none"
    init_lora_weights: bool | str = True
    rank_pattern: dict[str, int] = Field(default_factory=dict)
    alpha_pattern: dict[str, float] = Field(default_factory=dict)
    target_modules: str | frozenset[str] | None = None
    exclude_modules: str | frozenset[str] | None = None
    layers_to_transform: int | tuple[int, ...] | None = None
    modules_to_save: tuple[str, ...] = ()
    target_parameters: frozenset[str] = frozenset()
    trainable_token_indices: TokenIds | dict[str, TokenIds] = ()
    alora_invocation_tokens: TokenIds = ()
    _regex_seconds: list[float] = PrivateAttr(default_factory=lambda: [0.0])

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value is not None}

    @property
    def extras(self) -> dict[str, Any]:
        return self.model_extra or {}

    def get_rank(self, path: str) -> int:
        return self._get_pattern_value(self.rank_pattern, path, self.r)

    def get_alpha(self, path: str) -> float:
        return self._get_pattern_value(self.alpha_pattern, path, self.lora_alpha)

    def get_scale(self, path: str) -> float:
        rank = self.get_rank(path)
        return self.get_alpha(path) / (math.sqrt(rank) if self.use_rslora else rank)

    def get_token_indices(self, path: str) -> tuple[int, ...] | None:
        """Return the token ids whose rows PEFT replaces in the module `path`."""
        if isinstance(self.trainable_token_indices, dict):
            return next((ids for name, ids in self.trainable_token_indices.items() if path.endswith(name)), None)
        return None if get_module_role(path) == "head" else self.trainable_token_indices

    def find_target_parameter(self, path: str) -> str | None:
        """Return the parameter whose factors PEFT saves under `path`, or None if `path` is an ordinary module.

        PEFT wraps a module once for each parameter, in the module's order, and so adds `base_layer` to earlier ones.
        """
        module = regex.sub(r"(\.base_layer)+$", "", path)
        depth = path[len(module) :].count(".")
        names = {
            name for name in self._parameter_names if self._is_selected(self.target_parameters, f"{module}.{name}")
        }
        has_named_targets = self.target_modules not in (None, "all-linear")
        # A bare name such as `down_proj` matches below any module, but only a module of experts has that parameter.
        is_layer = self.is_target(path) if has_named_targets else "weight" not in names and "experts" not in module
        if not names or is_layer:
            return None
        names = {"weight"} if "weight" in names else names
        if depth >= len(names) or (len(names) > 1 and not names <= set(PARAMETER_ORDER)):
            raise LorascopeError(
                f"lorascope cannot tell which of target_parameters the tensors of {path} belong to; give an adapter "
                "that targets gate_up_proj and down_proj, or one parameter in each module."
            )
        ordered = [name for name in PARAMETER_ORDER if name in names] or list(names)
        return f"{module}.{ordered[-1 - depth]}"

    @cached_property
    def _parameter_names(self) -> set[str]:
        return {target.rpartition(".")[2] for target in self.target_parameters}

    def is_tied_head(self, path: str) -> bool:
        """Return True if PEFT gives this module the embedding's adapter, though the config does not list it."""
        return self.ensure_weight_tying and path.rpartition(".")[2] == "lm_head"

    def find_saved_module(self, path: str) -> str | None:
        """Return the module at or above `path` of which PEFT saves a whole copy, or None."""
        names = self.modules_to_save + (("classifier", "score") if self.task_type in ("SEQ_CLS", "TOKEN_CLS") else ())
        if self.is_tied_head(path) and any(name.endswith(TIED_EMBEDDING) for name in names):
            return path
        parts = path.split(".")
        prefixes = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        return next((prefix for prefix in prefixes if prefix.endswith(names)), None)

    def is_target(self, path: str) -> bool:
        """Return True if PEFT would adapt the module `path`. It ignores the tensors of any other."""
        if self.find_saved_module(path) or (self.exclude_modules and self._is_selected(self.exclude_modules, path)):
            return False
        if self.target_modules in (None, "all-linear"):
            return True
        if self.is_tied_head(path) and TIED_EMBEDDING in str(self.target_modules):
            return True
        assert self.target_modules is not None
        layers = (self.layers_to_transform,) if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        is_in_layers = not layers or get_layer_index(path) in layers or path in self.target_modules
        return is_in_layers and self._is_selected(self.target_modules, path)

    def _is_selected(self, selector: str | frozenset[str], path: str) -> bool:
        if isinstance(selector, str):
            return self._match_pattern(selector, path)
        parts = path.split(".")
        return any(".".join(parts[start:]) in selector for start in range(len(parts)))

    def _get_pattern_value(self, patterns: dict[str, Any], path: str, default: Any) -> Any:
        for pattern, value in patterns.items():
            # Merged adapters name each module in full. Comparing those as text keeps hundreds of them fast.
            if regex.fullmatch(r"\^(\w|\\\.)+", pattern):
                if pattern[1:].replace("\\", "") == path:
                    return value
            elif self._match_pattern(rf"(.*\.)?({pattern})", path):
                return value
        return default

    def _match_pattern(self, pattern: str, path: str) -> bool:
        start = time.process_time()
        try:
            # Counted repeats are unrolled at compile time, which the timeout does not cover.
            repeats = math.prod(int(count) or 1 for count in regex.findall(r"\{(\d+)", pattern[:MAX_PATTERN_LENGTH]))
            timeout = REGEX_TIMEOUT_SECONDS - self._regex_seconds[0]
            if len(pattern) > MAX_PATTERN_LENGTH or repeats > MAX_REPEATS or timeout <= 0:
                raise TimeoutError
            return regex.fullmatch(pattern, path, timeout=timeout) is not None
        except (TimeoutError, RecursionError, regex.error) as error:
            raise LorascopeError(
                f"The adapter's config holds a pattern that is invalid or too costly to match ({pattern[:60]}); "
                "do not load this adapter until its author lists the modules by name."
            ) from error
        finally:
            self._regex_seconds[0] += time.process_time() - start


def read_config_values(path: Path) -> dict[str, Any]:
    """Return the config's JSON object, without validating it."""
    values = read_json(path, "adapter config", MAX_CONFIG_BYTES)
    if not isinstance(values, dict):
        raise LorascopeError(f"Expected a JSON object in {path}, got {type(values).__name__}; download it again.")
    return values


def read_config(path: Path) -> AdapterConfig:
    """Return the validated config. A feature that lorascope cannot compute is refused by name."""
    config = AdapterConfig.parse(read_config_values(path), str(path))
    features = [
        name for key, name in UNSUPPORTED_FEATURES.items() if config.extras.get(key) not in (None, False, [], {})
    ]
    if config.peft_type.upper() != "LORA":
        features.append(config.peft_type)
    if features:
        raise LorascopeError(f"{path} uses {features[0]}, which lorascope does not support; give a plain LoRA adapter.")
    init = config.init_lora_weights
    if isinstance(init, str) and init.lower() not in BASE_PRESERVING_INITS:
        raise LorascopeError(
            f"{path} was initialised with {init}, which rewrites the base weights on loading; save it again with "
            "PEFT's path_initial_model_for_weight_conversion."
        )
    return config
