"""Fast paths that run several modules as one."""
