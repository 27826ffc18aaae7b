"""Queries a deployed classifier."""
