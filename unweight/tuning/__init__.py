"""Timing on the machine at hand."""
