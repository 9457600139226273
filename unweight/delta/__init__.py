"""The bases of deltas: recording, resolving, choosing and protecting them."""
