"""Measure in each process, collect in one, and keep the run record. Nothing here raises into training.

A measurement is an *entry*: a dict, and one JSON line of the record. It travels from a process's `timeline` and
`recorder`, through its `reporter` thread and one of the `links`, to the job's `collector`. That appends it to the
`record`, and files it under its step in a `run`, from which `summary` and `savings` are computed. The same
messages carry the watch for `hangs`.
"""
