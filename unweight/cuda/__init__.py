"""Compiles, checks and launches the GPU kernels, on raw addresses. Nothing here needs torch."""
