"""The optimiser loop, its losses and its checkpoints."""
