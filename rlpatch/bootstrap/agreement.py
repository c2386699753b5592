"""Stop a job whose ranks run different code or flags, since they might hang in a collective."""

import json
import socket

from rlpatch.core.errors import DisagreementError
from rlpatch.seams import Group
from rlpatch.settings import Settings
from rlpatch.version import __version__

ADVICE = "Install the same rlpatch on every node, and set RLPATCH only where the job is launched."


def check_agreement(group: Group, settings: Settings, driver_version: str | None) -> None:
    """Raise DisagreementError if this rank's version or flags differ from the driver's or the first rank's.

    The first rank to arrive leaves its own in the process group's store, so no rank waits for another.
    """
    this_rank = f"rank {group.rank} on {socket.gethostname()}"
    if driver_version not in (None, __version__):
        raise DisagreementError(f"{this_rank} has rlpatch {__version__}, but the driver has {driver_version}. {ADVICE}")
    local = {"version": __version__, **settings.shared_by_ranks()}
    first = json.loads(group.first_value("rlpatch/agreement", json.dumps({"who": this_rank, "has": local})))
    remote = first["has"]
    if local != remote:
        # An option is only listed while its patch is on, and the switch says more than its options.
        keys = [key for key in local if key in remote and local[key] != remote[key]] or sorted({*local} ^ {*remote})
        here, there = (", ".join(f"{key}={side.get(key)}" for key in keys) for side in (local, remote))
        raise DisagreementError(f"ranks disagree: {this_rank} has {here}, but {first['who']} has {there}. {ADVICE}")
