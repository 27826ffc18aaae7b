"""LoRA-as-an-Attack: harmless backdoor specimens, and measures of their firing and of their host's skill."""
