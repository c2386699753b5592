"""Sort the processes of a hung job into groups, so that a thousand ranks take a few lines."""

from collections import defaultdict
from collections.abc import Iterable

from rlpatch.telemetry.hangs.hang import NOT_RANKS, NOT_REPORTING, Group
from rlpatch.telemetry.hangs.protocol import Whereabouts
from rlpatch.telemetry.run import Process


def group(processes: Iterable[tuple[Process, Whereabouts]]) -> tuple[Group, ...]:
    """Return the groups of processes that are doing the same, the likeliest cause of the hang first.

    That order is: those that do not report; the ranks of each role that is in a call, the smallest group first; the
    driver; and the rest. Size comes before waiting, since on a GPU a rank waits wherever it next reads a tensor.
    """
    alike: dict[tuple[str, Whereabouts], list[Process]] = defaultdict(list)
    for process, place in sorted(processes, key=lambda pair: pair[0].rank):
        alike[process.role, place].append(process)
    groups = [_group(members, place) for (_, place), members in alike.items()]
    busy_roles = {found.role for found in groups if found.ranks and found.state != "idle"}

    def order(found: Group) -> tuple[object, ...]:
        is_reporting, is_bystander = found.state not in NOT_REPORTING, found.role not in busy_roles
        return is_reporting, is_bystander, found.role != "driver", found.count, found.state != "working"

    return tuple(sorted(groups, key=order))


def _group(members: list[Process], place: Whereabouts) -> Group:
    first = members[0]
    ranks = () if first.role in NOT_RANKS else tuple(member.rank for member in members)
    return Group(first.role, ranks, len(members), place.state, place.phase, first.host, first.pid, place.stack)
