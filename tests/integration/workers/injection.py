"""Make a patch's handlers raise on one rank. They come from the patches' tables, so none is missed."""

import contextlib
import itertools
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rlpatch import patches, seams
from rlpatch.core import LivePatch, Seam
from rlpatch.core.engine import Engine
from rlpatch.patches import batching

PATCHES = (batching.HOST, *patches.PATCHES)
CULPRIT = "1"
START = "start"
# A real job has one driver, but here every rank runs the driver's code, so these fail on all ranks alike.
IN_DRIVER = (
    *(seams.CONFIGURE, seams.PARTITION, seams.LOG_METRICS, seams.BEGIN_BATCH),
    *(seams.OLD_LOG_PROBS, seams.UPDATE_POLICY, seams.REQUEST_LOG_PROBS),
)
MOMENTS = ("first call", "later call", "on the way out")

drivers_patches = {}  # by name, in this process


class InjectedError(RuntimeError):
    pass


def separate_the_driver():
    """Give the driver's seams patches of their own, as another process has, so that a rank's failure spares them."""
    ranks_users = Engine._users

    def in_driver(live):
        copy = LivePatch(live.patch, live.options, live.required, folder=live.folder)
        return drivers_patches.setdefault(live.patch.name, copy)

    def users(engine, point):
        if point not in IN_DRIVER:
            return ranks_users(engine, point)
        return [in_driver(live) for live in engine.patches if point in live.patch.hook_points]

    Engine._users = users


def place_of(point, handler):
    """Name a seam by its constant, and the sites that a patch wraps directly by their handler."""
    return point.name.upper() if isinstance(point, Seam) else handler.__name__


def places_of(patch):
    return [START, *dict.fromkeys(itertools.starmap(place_of, (*patch.wraps.items(), *patch.around.items())))]


def is_in_driver(fault):
    return fault[1] in [seam.name.upper() for seam in IN_DRIVER]


def rounds(moment, reached):
    """Return each job's faults, as (patch, place). An error turns a collective patch off, so it gets one in a job."""
    columns = defaultdict(list)
    for patch in PATCHES:
        least = 2 if moment == "later call" else 1
        faults = [(patch.name, place) for place in places_of(patch) if reached[patch.name, place] >= least]
        at_start = [fault for fault in faults if fault[1] == START]
        in_handlers = [fault for fault in faults if fault[1] != START]
        groups = [[fault] for fault in in_handlers] if patch.is_collective or patch.host else [in_handlers]
        if moment == "first call":
            groups.append(at_start)
        # Once the pipeline has failed, `skip` leaves nothing out, so its own faults need other jobs.
        columns["skip" if patch is batching.HOST else patch.name] += groups
    return [list(itertools.chain(*groups)) for groups in itertools.zip_longest(*columns.values(), fillvalue=[])]


@dataclass
class Injector:
    """Counts the calls at every place. With no faults, that shows which places a job reaches."""

    faults: dict = field(default_factory=dict)  # (patch, place): the number of the call that fails, and those after
    on_the_way_out: bool = False
    calls: Counter = field(default_factory=Counter)
    fired: set = field(default_factory=set)

    def install(self):
        separate_the_driver()
        for patch in PATCHES:
            vars(patch)["start"] = self._wrapping(patch.start or (lambda _: None), (patch.name, START))
            for table, wrap in ((patch.wraps, self._wrapping), (patch.around, self._surrounding)):
                for point, handler in table.items():
                    table[point] = wrap(handler, (patch.name, place_of(point, handler)))

    def _is_due(self, place):
        self.calls[place] += 1
        is_here = os.environ["RANK"] == CULPRIT or is_in_driver(place)
        return is_here and self.calls[place] >= self.faults.get(place, float("inf"))

    def _fire(self, place):
        self.fired.add(place)
        raise InjectedError(f"injected at {place}")

    def _wrapping(self, function, place):
        def run(argument):
            is_due = self._is_due(place)
            if is_due and not self.on_the_way_out:
                self._fire(place)
            result = function(argument)
            if is_due:
                self._fire(place)
            return result

        return run

    def _surrounding(self, function, place):
        @contextlib.contextmanager
        def run(call):
            is_due = self._is_due(place)
            if is_due and not self.on_the_way_out:
                self._fire(place)
            with function(call) or contextlib.nullcontext():
                yield
            if is_due:
                self._fire(place)

        return run
