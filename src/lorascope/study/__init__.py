"""Grids of runs from a TOML file, which share work and resume."""
