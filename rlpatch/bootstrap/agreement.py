"""Ranks that run different patches may hang in a collective, so they are stopped as they meet."""

import json
import socket

from rlpatch.core.errors import DisagreementError
from rlpatch.seams import Group
from rlpatch.settings import Settings
from rlpatch.version import __version__

ADVICE = "Install the same rlpatch on every node, and set RLPATCH only where the job is launched."


def check_agreement(group: Group, settings: Settings, driver_version: str | None) -> None:
    """Compare with the first rank to arrive, through the group's store: no rank waits for another."""
    me = f"rank {group.rank} on {socket.gethostname()}"
    if driver_version not in (None, __version__):
        raise DisagreementError(f"{me} has rlpatch {__version__}, but the driver has {driver_version}. {ADVICE}")
    mine = {"version": __version__, **settings.behaviour()}
    first = json.loads(group.first_value("rlpatch/agreement", json.dumps({"who": me, "has": mine})))
    theirs = first["has"]
    if mine != theirs:
        # An option is only listed while its patch is on, and the switch says more than its options.
        keys = [key for key in mine if key in theirs and mine[key] != theirs[key]] or sorted({*mine} ^ {*theirs})
        here, there = (", ".join(f"{key}={side.get(key)}" for key in keys) for side in (mine, theirs))
        raise DisagreementError(f"ranks disagree: {me} has {here}, but {first['who']} has {there}. {ADVICE}")
