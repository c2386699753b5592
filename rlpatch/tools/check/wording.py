"""Phrases for counts and lists in findings and reports."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """Return "1 error" or "2 errors"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_few(names: Sequence[str], limit: int) -> str:
    """Return up to `limit` names and a count of the rest, as in "a, b and 3 more"."""
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown
