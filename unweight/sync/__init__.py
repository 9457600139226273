"""Weight sync: each training step goes from a trainer to its readers as a small bundle."""
