"""What the tree promises: the order of wrappers, one place for upstream's keys, and only patches in `patches`."""

import itertools
import pkgutil
import re
from collections import defaultdict

import pytest

from rlpatch import patches, seams
from rlpatch.core import Cause, LivePatch, Outcome, Patch, Site, State, Upstream
from rlpatch.core.engine import Engine
from rlpatch.telemetry.run import Process
from rlpatch.trainers import UPSTREAMS
from tests.support import ROOT


def target(x):
    return x


def test_seams_that_share_a_function_have_a_written_order():
    by_function = defaultdict(set)
    for seam, sites in itertools.chain(*(upstream.sites.items() for upstream in UPSTREAMS)):
        for site in sites:
            by_function[site.target].add(seam)
    assert {seam for shared in by_function.values() if len(shared) > 1 for seam in shared} == set(seams.NESTING)


@pytest.mark.parametrize("listed", itertools.permutations((seams.SPLIT, seams.BUDGET)))
def test_wrappers_nest_by_seam_and_then_by_patch(listed):
    entered = []

    def patch(name):
        def noting(seam):
            return lambda call: entered.append(f"{name} {seam.name}") or call.proceed()

        return LivePatch(Patch(name, wraps={seam: noting(seam) for seam in listed}))

    upstream = Upstream("tests", "tests", {seam: [Site(f"{__name__}:target")] for seam in listed})
    engine = Engine([patch("first"), patch("last")], [upstream], seams.NESTING)
    engine.start()
    target(1)
    engine.stop()
    assert entered == ["last budget", "first budget", "last split", "first split"]


def test_timing_is_outside_every_other_patch():
    assert patches.PATCHES[-1].name == "timing"


def test_the_patches_folder_lists_the_patches():
    files = {each.name for each in pkgutil.iter_modules(patches.__path__)}
    assert files == {patch.name for each in patches.PATCHES for patch in (each, each.host) if patch}


def test_only_each_trainers_own_packages_spell_its_sections():
    others = (file for file in (ROOT / "rlpatch").rglob("*.py") if file.parent.name not in ("verl", "skyrl"))
    assert [file for file in others if re.search("actor_rollout_ref|megatron_config", file.read_text())] == []


def test_an_outcomes_details_reach_the_record_and_are_cleared_again():
    process = Process()
    for outcome in (Outcome(State.UNSUPPORTED, "a", 1, Cause.SETTINGS, "b=1", "c=2"), Outcome(State.APPLIED, "d")):
        process.update({"patches": {"pack": outcome.as_dict(whole=True)}})
        assert process.patches["pack"] == outcome
