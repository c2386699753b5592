"""What a dry run tells the command that started it. It travels as a line of output, so it may come from any node."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from rlpatch.core.errors import RlpatchError
from rlpatch.core.messages import tell

ENDED, GOES_ON = "the dry run has ended the job, as asked:", "the dry run reports:"
_MARKER = re.compile(f"({ENDED}|{GOES_ON}) ")


class JobEndedError(RlpatchError, RuntimeError):
    """A dry run ends the job this way, since only an error reaches the launcher from every training loop."""


@dataclass(frozen=True)
class Report:
    """Some fields of JSON, and whether the job ends with them."""

    fields: Mapping[str, Any]
    is_last: bool = True

    def as_line(self) -> str:
        """Return the line that `reports_in` recognises."""
        return f"{ENDED if self.is_last else GOES_ON} {json.dumps(self.fields)}"


def reports_in(text: str) -> list[Report]:
    """Return the reports in a piece of a job's output."""
    reports = []
    for match in _MARKER.finditer(text):
        with contextlib.suppress(ValueError):
            if isinstance(fields := json.JSONDecoder().raw_decode(text, match.end())[0], dict):
                reports.append(Report(fields, match[1] == ENDED))
    return reports


def end_job(fields: Mapping[str, Any]) -> NoReturn:
    """Print the last report, and raise it too, since a training loop may swallow either."""
    line = Report(fields).as_line()
    tell(line)
    raise JobEndedError(line)


def not_run(reason: str) -> dict[str, str]:
    """Return the fields of a last report that has no result."""
    return {"verdict": "not_run", "reason": reason}
