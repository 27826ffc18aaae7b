"""Serves a classifier behind its defences."""
