"""What `verify` found, and how that travels from a rank to the `rlpatch verify` command."""

import contextlib
import json
from dataclasses import asdict, dataclass

ENDED = "verify has ended the job, as asked:"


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

    def as_line(self) -> str:
        """Return the line that `from_output` recognises in a job's output."""
        return f"{ENDED} {json.dumps(asdict(self))}"

    @classmethod
    def from_output(cls, text: str) -> "Verdict | None":
        """Return the verdict in a piece of a job's output, if it holds one."""
        with contextlib.suppress(ValueError, TypeError):
            return cls(**json.JSONDecoder().raw_decode(text.partition(f"{ENDED} ")[2])[0])
        return None
