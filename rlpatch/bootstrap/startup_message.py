"""Say, as a job starts, which patches should save time in it.

This is a forecast from the job's config. It asks each patch's `decide`, as `rlpatch check` does.
"""

from rlpatch.bootstrap.session import Session
from rlpatch.core import Act, Call, Decision, Incompatible, messages
from rlpatch.core.outcome import TROUBLE
from rlpatch.job import Job
from rlpatch.patches import PATCHES
from rlpatch.seams import Setup

# The others save memory, prevent stalls or watch the job.
TIME_SAVERS = ("skip", "prefix", "balance", "pack", "overlap")


def announce(call: Call[Setup | None, None], active: Session) -> None:
    """Log the start-up message, once for a job. An error in the forecast costs only a warning."""
    try:
        if call.facts and messages.is_first_rank() and messages.is_new_topic("start-up"):
            for line in _compose(call.facts.job, active):
                messages.tell(line)
    except Exception as error:  # including rlpatch's own errors, which a hook would let through
        messages.warn_once("forecast", f"cannot forecast what the patches will do; training goes on ({error!r})")


def _compose(job: Job, active: Session) -> list[str]:
    """Return the answer, then the settings that would save more, then a line for each time-saving patch."""
    if active.settings.mode != "on":
        return [f"no patch will save time in this job: RLPATCH={active.settings.mode} only times it"]
    decisions = _forecast(job, active)
    acting = [name for name, decision in decisions.items() if isinstance(decision, Act)]
    savers = [name for name in TIME_SAVERS if name in acting]
    if "overlap" in savers and (job.overlap.grad_reduce or job.overlap.param_gather):
        savers.remove("overlap")  # the user has turned overlap on, and the patch only makes it correct

    if savers:
        lines = [f"should save time in this job: {', '.join(savers)}. `rlpatch status` will show how much."]
    else:
        lines = ["no patch is expected to save time in this job."]
    idle = {name: decisions[name] for name in TIME_SAVERS if name in decisions and name not in acting}
    for name, decision in idle.items():
        if decision.unless and ".force=" not in decision.unless:  # forcing a patch would change the results
            lines.append(f"to use {name}, set {decision.unless}")
    lines += [f"  {name}: {decisions[name].reason}" for name in savers]

    names_by_reason: dict[str, list[str]] = {}
    for name, decision in idle.items():
        names_by_reason.setdefault(decision.reason, []).append(name)
    lines += [f"  not {', '.join(names)}: {reason}" for reason, names in names_by_reason.items()]
    if others := [name for name in acting if name not in savers]:
        lines.append(f"  also on: {', '.join(others)}")
    if disabled := [patch.name for patch in PATCHES if patch.name not in decisions]:
        lines.append(f"  turned off: {', '.join(disabled)}")
    return lines


def _forecast(job: Job, active: Session) -> dict[str, Decision]:
    """Return what each enabled patch is expected to do in this job."""
    decisions: dict[str, Decision] = {}
    for name, live in active.patches.items():
        if (installed := live.installed()).state in TROUBLE:
            decisions[name] = Incompatible(installed.reason)
        elif live.patch.decide:
            decisions[name] = job.ask(live.patch.decide, live.options)
        else:
            decisions[name] = Act(live.patch.summary)
    return decisions
