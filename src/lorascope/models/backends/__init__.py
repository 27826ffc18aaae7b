"""The packed backend: fast replacements for parts of transformers' networks."""
