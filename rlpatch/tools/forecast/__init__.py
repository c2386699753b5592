"""Forecast the speed-up of a run from its settings and its log. `check` and `diagnose` each fill in the `inputs`.

`passes` describes the passes to `rlpatch.planning.cost`, which also prices a patched job's savings. `decoding` models
the rollout engine, and `speedup` gives the ranges. docs/savings.md has the method.
"""
