"""CPU substitutes for what needs a GPU, shared by both trainers.

A module's `ADAPTERS` maps an upstream module's name to a function that adapts it, once it has been imported.
"""
