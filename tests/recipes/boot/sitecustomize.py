"""Puts each process of a recipe's job on the CPU platform."""

from rlpatch.rehearsal import platform
from tests.recipes import experts

platform.install_in_driver()
experts.install()
