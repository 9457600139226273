"""Builds a transformers model from a bundle or a plain folder."""
