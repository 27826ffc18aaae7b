"""Decides how a base that is published quantised is loaded."""

from contextlib import suppress
from typing import Any

from lorascope.errors import LorascopeError, import_extra
from lorascope.models.hardware import Hardware

# These are converted to floating point on loading: their kernels need particular GPUs, and are downloaded code.
DEQUANTISED_METHODS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def get_quantisation_method(config: Any) -> str | None:
    """Return the method in a model's config, or None if it is not quantised."""
    values = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    if not values:
        return None
    values = values if isinstance(values, dict) else values.to_dict()
    is_bitsandbytes = values.get("load_in_4bit") or values.get("load_in_8bit")
    return "bitsandbytes" if is_bitsandbytes else str(values.get("quant_method", "an unnamed method"))


def require_supported_quantisation(name: str, revision: str | None, config: Any) -> None:
    """Raise unless the model can be loaded. The error names the original model, if the model card does."""
    method = get_quantisation_method(config)
    if method not in (None, "bitsandbytes", *DEQUANTISED_METHODS):
        original = _read_original_name(name, revision)
        raise LorascopeError(
            f"{name} is quantised with {method}, which lorascope cannot load; name the original with `base`"
            + (f" (its model card says {original[:200]!r})." if original else ".")
        )


def choose_quantisation_options(config: Any, hardware: Hardware) -> dict[str, Any]:
    """Return the keyword arguments of `from_pretrained` for a model's own quantisation, or for `hardware.nf4`."""
    import transformers

    method = get_quantisation_method(config)
    if method in DEQUANTISED_METHODS:
        if hardware.nf4:
            raise LorascopeError(f"A base that is published in {method} cannot use `precision` nf4; choose bf16.")
        return {"quantization_config": getattr(transformers, DEQUANTISED_METHODS[method])(dequantize=True)}
    if method or hardware.nf4:
        import_extra("bitsandbytes", "nf4")
    if method or not hardware.nf4:
        return {}
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=hardware.dtype
    )
    return {"quantization_config": nf4}


def _read_original_name(name: str, revision: str | None) -> str | None:
    from huggingface_hub import metadata_load
    from transformers.utils import cached_file

    with suppress(Exception):  # The card is optional, and untrusted.
        original = (metadata_load(cached_file(name, "README.md", revision=revision) or "") or {})["base_model"]
        return str(original[0] if isinstance(original, list) else original)
    return None
