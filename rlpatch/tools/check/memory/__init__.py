"""Estimate whether a job fits its GPUs. docs/memory.md has the method."""
