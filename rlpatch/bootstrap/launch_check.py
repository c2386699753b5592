"""Run the launch rules on a job's resolved config, before its model loads."""

import os
from collections.abc import Sequence

from rlpatch.bootstrap.session import Session
from rlpatch.config.launch import Finding
from rlpatch.core import Call, messages
from rlpatch.core.errors import LaunchError
from rlpatch.core.outcome import TROUBLE
from rlpatch.seams import LaunchConfig

MAX_WARNINGS_SHOWN = 3  # so that the start-up message fits on a screen; errors are always shown


def find_faults(call: Call[LaunchConfig | None, None], active: Session) -> list[Finding]:
    """Return the errors and warnings that the user has not silenced. Under `strict`, raise LaunchError on an error."""
    settings = active.settings
    if not settings.values["check"]:
        return []
    try:
        if call.facts is None:  # this config has been checked already
            return []
        from rlpatch.tools.check.running import check_config  # here, so that only one process of a job imports it

        working = frozenset(name for name, live in active.patches.items() if live.installed().state not in TROUBLE)
        findings = check_config(call.facts, os.environ, working, settings.as_variables())
    except Exception as error:  # including rlpatch's own errors, which a hook would let through
        messages.warn_once("check", f"the launch rules failed; training goes on ({type(error).__name__}: {error})")
        return []
    faults = [finding for finding in findings if finding.severity != "note" and finding.rule not in settings.ignored]
    errors = [_describe(fault) for fault in faults if fault.severity == "error"]
    if errors and settings.strict:
        warn_about(faults)
        raise LaunchError(f"{' '.join(errors)} To start anyway, name the rule in `ignore`, or turn `strict` off.")
    return faults


def warn_about(faults: Sequence[Finding]) -> None:
    """Warn once about every error and the first few warnings, and name the rules of the rest."""
    errors = [fault for fault in faults if fault.severity == "error"]
    warnings = [fault for fault in faults if fault.severity != "error"]
    for fault in (*errors, *warnings[:MAX_WARNINGS_SHOWN]):
        messages.warn_once_for_job(f"check {fault.rule} {fault.keys}", _describe(fault))
    if rules := dict.fromkeys(f"[{fault.rule}]" for fault in warnings[MAX_WARNINGS_SHOWN:]):
        text = f"`rlpatch check` on this log or on the launch script explains the other warnings: {' '.join(rules)}"
        messages.warn_once_for_job("check, other warnings", text)


def _describe(fault: Finding) -> str:
    return f"{fault.message} {fault.fix} [{fault.rule}]"
