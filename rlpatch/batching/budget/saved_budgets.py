"""Keep token budgets in files, so that a job that ran out of memory restarts with less."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from rlpatch.core.messages import warn_once

FORMAT = 1
LONGEST_FILE = 1 << 16


@dataclass(frozen=True)
class SavedBudget:
    """The files that hold the budget of one kind of pass, for one job."""

    folder: Path
    job: dict[str, int | str]  # a budget is only used again if all of this is the same

    @property
    def pattern(self) -> Path:
        """Return the glob pattern that matches every rank's file."""
        digest = hashlib.sha256(json.dumps(self.job, sort_keys=True).encode()).hexdigest()[:12]
        return self.folder / f"{self.job['kind']}-{digest}-rank*.json"

    def save(self, rank: int, tokens: int) -> Path:
        """Write a budget, and return the file. Each rank has its own, since several may run out of memory at once."""
        file = self.pattern.with_name(self.pattern.name.replace("*", str(rank)))
        draft = file.with_suffix(f".{os.getpid()}.part")
        self.folder.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"format": FORMAT, "tokens": tokens, "job": self.job}, indent=2) + "\n")
        return draft.replace(file)

    def load(self) -> tuple[int, Path] | None:
        """Return the lowest budget that any rank saved, with its file, or None if there is none."""
        saved = ((_tokens_in(file), file) for file in self.folder.glob(self.pattern.name))
        return min(((tokens, file) for tokens, file in saved if tokens), default=None)


def _tokens_in(file: Path) -> int | None:
    try:
        with file.open("rb") as stream:
            saved = json.loads(stream.read(LONGEST_FILE))
        for key in ("format", "tokens"):
            if type(saved[key]) not in (int, float) or not 0 < saved[key] < 1 << 40 or saved[key] % 1:
                raise ValueError(f"{key} is not a positive whole number")
        if saved["format"] > FORMAT:
            raise ValueError(f"it has format {saved['format']}, and this rlpatch reads up to {FORMAT}")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        warn_once(f"saved {file}", f"autotune ignores {file} ({type(error).__name__}: {error})")
        return None
    return int(saved["tokens"])
