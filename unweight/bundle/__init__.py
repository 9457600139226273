"""Reads checkpoints; writes, reads and verifies bundles. Nothing here needs torch."""
