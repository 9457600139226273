"""Files, whatever they hold: reading them, atomic outputs, names, limits, digests and progress."""
