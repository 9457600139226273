"""Generates text with a transformers model."""
