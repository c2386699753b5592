"""Make a patch's own functions raise on one rank. The seams come from the patches' tables, so none is missed."""

import contextlib
import itertools
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

from rlpatch import patches, seams
from rlpatch.patches import batching, skip

PATCHES = (batching.HOST, *patches.PATCHES)
CULPRIT = "1"
START = "start"
# A real job has one driver, but here every rank runs the driver's code, so these fail on all ranks alike.
IN_DRIVER = (seams.CONFIGURE, seams.DEAL, seams.LOG_METRICS, seams.BEGIN_BATCH, seams.OLD_LOG_PROBS)
IN_DRIVER += (seams.UPDATE_POLICY, seams.REQUEST_LOG_PROBS)
MOMENTS = ("first call", "later call", "on the way out")


class InjectedError(RuntimeError):
    pass


def places_of(patch):
    return [START, *(seam.name.upper() for seam in (*patch.wraps, *patch.around))]


def rounds(moment, reached):
    """Each round is one job's faults, as (patch, place). An error turns a `together` patch off, so it gets one."""
    columns = defaultdict(list)
    for patch in PATCHES:
        least = 2 if moment == "later call" else 1
        places = [(patch.name, place) for place in places_of(patch) if reached[patch.name, place] >= least]
        starts = [each for each in places if each[1] == START]
        seams = [each for each in places if each[1] != START]
        groups = [[each] for each in seams] if patch.together or patch.host else [seams]
        # The pipeline's failure turns `skip` off too, and here that would reach the driver's side on one rank alone.
        columns["skip" if patch is batching.HOST else patch.name] += (
            [*groups, starts] if moment == "first call" else groups
        )
    return [list(itertools.chain(*groups)) for groups in itertools.zip_longest(*columns.values(), fillvalue=[])]


@dataclass
class Injector:
    """Counts the calls at every place. With no faults, that shows which places a job reaches."""

    faults: dict = field(default_factory=dict)  # (patch, place): the number of the call that fails, and those after
    on_the_way_out: bool = False
    calls: Counter = field(default_factory=Counter)
    fired: set = field(default_factory=set)

    def install(self):
        # A real driver does not share its rank's failed sites, so it asks the workers, and every copy here must too.
        skip._drivers_blocker = lambda live, batch, own=skip._drivers_blocker: own(
            SimpleNamespace(options=live.options, unusable_sites=str), batch
        )
        for patch in PATCHES:
            if patch.together and not any(self._is_in_driver(place) for place in self.faults if place[0] == patch.name):
                # A real driver goes on as before when its patch fails in a rank.
                vars(patch)["rescue"] = {
                    seam: patch.wraps[seam] for seam in IN_DRIVER if seam in patch.wraps
                } | patch.rescue
            vars(patch)["start"] = self._wrapping(patch.start or (lambda _: None), (patch.name, START))
            for table, wrap in ((patch.wraps, self._wrapping), (patch.around, self._surrounding)):
                for seam, function in table.items():
                    table[seam] = wrap(function, (patch.name, seam.name.upper()))

    def _is_in_driver(self, place):
        return place in (("balance", START), ("skip", START)) or any(
            place[1] == seam.name.upper() for seam in IN_DRIVER
        )

    def _is_due(self, place):
        self.calls[place] += 1
        is_here = os.environ["RANK"] == CULPRIT or self._is_in_driver(place)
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
