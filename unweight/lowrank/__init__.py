"""Finds the low-rank term by which a matrix differs from its base, as a merged adapter does."""
