"""Run the launch rules on a job's resolved config, before its model loads."""

import os

from rlpatch.bootstrap import session
from rlpatch.core import Call, messages
from rlpatch.core.errors import RlpatchError
from rlpatch.core.outcome import TROUBLE
from rlpatch.seams import LaunchConfig


class LaunchError(RlpatchError, RuntimeError):
    """Under `strict`, a rule found that the job would crash, hang or learn wrongly."""


def read_config(call: Call[LaunchConfig | None, None]) -> object:
    active = session.current()
    if active and active.settings.values["check"]:
        try:
            errors = _warn_about_findings(call.facts, active) if call.facts else []
        except Exception as error:  # even our own kinds, which a hook would let through
            errors = []
            messages.warn_once("check", f"the launch rules failed; training goes on ({type(error).__name__}: {error})")
        if errors and active.settings.strict:
            raise LaunchError(f"{' '.join(errors)} To start anyway, name the rule in `ignore`, or turn `strict` off.")
    return call.proceed()


def _warn_about_findings(config: LaunchConfig, active: session.Session) -> list[str]:
    """Returns the errors."""
    from rlpatch.tools.check.running import check_config  # only one process of a job needs it

    patches = frozenset(live.patch.name for live in active.engine.patches if live.installed().state not in TROUBLE)
    errors = []
    for finding in check_config(config, os.environ, patches, active.settings.as_variables()):
        if finding.severity != "note" and finding.rule not in active.settings.ignored:
            text = f"{finding.message} {finding.fix} [{finding.rule}]"
            messages.warn_once_for_job(f"check {finding.rule} {finding.keys}", text)
            errors += [text] * (finding.severity == "error")
    return errors
