"""The guard: it says whether a fast path may run in place of a module's own code."""
