"""Put a hang into words that fit one screen. `tools.diagnose.readers.hang_lines` reads them back from a log."""

import itertools
from collections import Counter
from collections.abc import Sequence

from rlpatch.telemetry.hangs.hang import Group, Hang
from rlpatch.telemetry.rows import printable

MOST_GROUPS, MOST_FRAMES, MOST_RANGES = 4, 6, 6  # the driver is shown besides
STATES = {
    "working": "working",
    "waiting": "waiting",
    "idle": "idle",
    "silent": "not reporting",
    "stopped": "not reporting (stopped by a signal)",
}
NAMED, OVER = "hang: no step has ended for", "the hang is over, after"


def warning(hang: Hang) -> str:
    """Return the warning for the job's log. Each line is marked as rlpatch's, since other output may come between."""
    return "\nrlpatch:   ".join([f"{headline(hang)} The job is left running.", *details(hang)])


def recovery(seconds: float) -> str:
    """Return the warning that takes back the last one, once a step has ended after all."""
    return f"{OVER} {seconds:.0f} s. Training goes on."


def headline(hang: Hang) -> str:
    """Return the sentence that says for how long no step has ended."""
    after = "" if hang.after_step is None else f" after step {hang.after_step}"
    usual = "" if hang.usual_s is None else f", where {hang.usual_s:.1f} s is usual"
    return f"{NAMED} {hang.seconds:.0f} s{after}{usual}."


def details(hang: Hang) -> list[str]:
    """Return a line for each of the first groups and the driver, with its innermost frames, and one for the rest."""
    shown = list(hang.groups[:MOST_GROUPS])
    shown += [group for group in hang.groups[MOST_GROUPS:] if group.role == "driver"][:1]
    lines = []
    for group in shown:
        lines.append(f"{describe(group)} [{group.host} pid {group.pid}]")
        lines += (f"    {frame}" for frame in group.stack[:MOST_FRAMES])
    rest: Counter[str] = Counter()
    for group in hang.groups:
        if group not in shown:
            rest[_doing(group)] += group.count
    if rest:
        commonest = ", ".join(f"{count} {doing}" for doing, count in rest.most_common(MOST_GROUPS))
        lines.append(f"and {rest.total()} more in the record: {commonest}{', ...' if len(rest) > MOST_GROUPS else ''}")
    return list(map(printable, lines))


def describe(group: Group) -> str:
    """Return who is doing what, such as `actor ranks 0-6, 9 (8): waiting in grad_sync`."""
    who = group.role
    if group.ranks:
        who += f" {'rank' if group.count == 1 else 'ranks'} {_ranges(group.ranks, group.count)}"
    if group.count > 1:
        who += f" ({group.count})"
    return f"{who}: {_doing(group)}"


def _doing(group: Group) -> str:
    state = STATES.get(group.state, group.state)
    return f"{state} in {group.phase}" if group.phase else state


def _ranges(ranks: Sequence[int], count: int) -> str:
    """Return sorted ranks as `0-6, 9`, with an ellipsis if that is not all `count` of them."""
    neighbours = itertools.groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in neighbours][:MOST_RANGES]
    parts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(parts if sum(map(len, runs)) >= count else [*parts, "..."])
