"""Generates images from class names."""
