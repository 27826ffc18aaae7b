"""Finds a backdoor from the adapter and its base alone."""
