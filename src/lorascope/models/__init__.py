"""Loads a base model, and computes with it under an adapter."""
