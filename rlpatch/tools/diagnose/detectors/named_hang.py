"""A hang that the job itself named while it lasted."""

from dataclasses import asdict

from rlpatch.telemetry.hangs import text
from rlpatch.telemetry.hangs.hang import NOT_REPORTING, Hang
from rlpatch.tools.diagnose.finding import Finding, span

MOST_NAMED = 3  # groups, in the message
_RESUME = "End the job if it is still running, and resume from the last checkpoint."


def finding_of(hang: Hang) -> Finding:
    """Return a crash with the cause `hang`, or a note if a step ended after all."""
    suspect = hang.suspect
    lead = hang.groups[0] if hang.groups else None
    when = "before its first step" if hang.after_step is None else f"after step {hang.after_step:,}"
    usual = "" if hang.usual_s is None else f", where {span(hang.usual_s)} is usual"
    seconds = hang.lasted_s or hang.seconds
    what = f"hung {when}, and then went on" if hang.is_over else f"hung {when}"
    message = f"The job {what}. No step ended for {'' if hang.lasted_s else 'at least '}{span(seconds)}{usual}."
    if lead:
        message += f" Found {'; '.join(map(text.describe, hang.groups[:MOST_NAMED]))}."
    evidence = {"after_step": hang.after_step, "silent_s": seconds, "groups": list(map(asdict, hang.groups))}
    evidence["restarted"] = hang.was_restarted
    return Finding(
        "hang" if hang.is_over else "crash",
        fault=not hang.is_over,
        phase=(lead and lead.phase) or "step",
        message=message,
        fix=f"{_where_to_look(hang)} {'If such steps are normal, raise `timing.hang_s`.' if hang.is_over else _RESUME}",
        evidence=evidence,
        cause="hang",
        likely=False,
        rank=suspect.ranks[0] if suspect and suspect.ranks else None,
        listing=text.details(hang),
    )


def _where_to_look(hang: Hang) -> str:
    suspect = hang.suspect
    if suspect is None:
        return "No rank differs from the others, so look at what the first stack waits for."
    if suspect.state in NOT_REPORTING:
        return (
            f"Process {suspect.pid} on {suspect.host} was stopped, held the GIL or had died. Look at that node's "
            f"`dmesg`, and while it hangs run `py-spy dump --native --pid {suspect.pid}` there."
        )
    return f"Process {suspect.pid} on {suspect.host} is the odd one out, so start from its stack."
