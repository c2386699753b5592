"""What `verify` found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """The result of running one pass both stock and patched."""

    verdict: str  # equal, differs, cannot_tell or not_run
    reason: str
    gap: float | None = None
    noise: float | None = None
    stock_s: float | None = None
    patched_s: float | None = None
    patches: tuple[str, ...] = ()  # that were turned off
