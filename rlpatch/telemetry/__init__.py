"""Measure in each process, collect in one, and keep the run record. Nothing here raises into training."""
