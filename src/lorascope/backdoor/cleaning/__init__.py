"""Removes backdoors, and verifies the result."""
