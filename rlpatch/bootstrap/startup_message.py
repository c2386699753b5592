"""Say, as a job starts, which patches should save time in it.

This is the forecast of `rlpatch check`, made from the job's resolved config.
"""

from dataclasses import replace

from rlpatch.bootstrap.session import Session
from rlpatch.core import Act, Call, Decision, Incompatible, messages
from rlpatch.core.outcome import TROUBLE
from rlpatch.job import Job
from rlpatch.patches import PATCHES
from rlpatch.seams import Setup

# The others save memory, prevent stalls or watch the job.
TIME_SAVERS = ("skip", "prefix", "recompute", "balance", "pack", "overlap", "drafts")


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
    blocked = {name: decisions[name] for name in TIME_SAVERS if name in decisions and name not in acting}

    if savers:
        lines = [f"patches that should save time in this job: {', '.join(savers)}"]
    else:
        lines = ["no patch is expected to save time in this job"]
    for setting, names in _names_by_text({name: decision.unless for name, decision in blocked.items()}).items():
        if setting and ".force=" not in setting:  # forcing a patch would change the results
            lines.append(f"to let {names} act, set {setting}")
    if savers and "timing" in acting:
        lines.append("to see what they have saved, run `rlpatch status`")

    lines += [f"  {name}: {decisions[name].reason}" for name in savers]
    for reason, names in _names_by_text({name: decision.reason for name, decision in blocked.items()}).items():
        lines.append(f"  no gain expected from {names}: {reason}")
    if not job.model.config:
        kind = "an MoE model" if job.model.is_named_as_moe else "a dense text model"
        lines.append(f"  this assumes {kind}, going by its name, since its config.json is not on this node")
    others = {
        "also on": [name for name in acting if name not in savers],
        "idle": [name for name in decisions if name not in acting and name not in blocked],
        "turned off": [patch.name for patch in PATCHES if patch.is_on_by_default and patch.name not in decisions],
    }
    return lines + [f"  {label}: {', '.join(names)}" for label, names in others.items() if names]


def _names_by_text(texts: dict[str, str]) -> dict[str, str]:
    """Return each distinct text with the patches that have it, so that they can share a line."""
    return {text: " and ".join(name for name in texts if texts[name] == text) for text in texts.values()}


def _forecast(job: Job, active: Session) -> dict[str, Decision]:
    """Return what each enabled patch is expected to do in this job."""
    from rlpatch.tools.check.forecast import forecast  # here, so that only one process of a job imports it

    expected = forecast(replace(job, launch=replace(job.launch, flags=active.settings.as_variables())))
    decisions: dict[str, Decision] = {}
    for name, live in active.patches.items():
        installed = live.installed()
        decisions[name] = Incompatible(installed.reason) if installed.state in TROUBLE else expected[name]
    return decisions
