"""Puts each process of a recipe's job on the CPU platform."""

from rlpatch.tools.rehearsal import platform

platform.install_in_driver()
