"""Converts a class's directory name to the text that prompts and embedders receive."""

import re


def format_class_name(name: str) -> str:
    """Return `name` without a numbering prefix and underscores: `001.Black_footed_Albatross` has both."""
    return re.sub(r"^\d+\.(?=[\s_]*[^\W\d_])", "", name).replace("_", " ").strip()
