"""What the tree promises: the order of wrappers, one place for upstream's keys, and only patches in `patches`."""

import itertools
import json
import pkgutil
import re
from collections import defaultdict

import pytest

from rlpatch import patches, seams
from rlpatch.bootstrap.workers import BOOTSTRAP
from rlpatch.core import Cause, LivePatch, Outcome, Patch, Seam, Site, State, Upstream
from rlpatch.core.engine import Engine
from rlpatch.telemetry.run import Process
from rlpatch.trainers import UPSTREAMS
from tests.support import ROOT

EVERY_PATCH = (BOOTSTRAP, patches.batching.HOST, *patches.PATCHES)


def target(x):
    return x


def test_seams_that_share_a_function_have_a_written_order():
    by_function = defaultdict(set)
    for seam, sites in itertools.chain(*(upstream.sites.items() for upstream in UPSTREAMS)):
        for site in sites:
            by_function[site.target].add(seam)
    assert {seam for shared in by_function.values() if len(shared) > 1 for seam in shared} == set(seams.NESTING)


def test_every_seam_has_a_handler_and_a_site():
    declared = {value for value in vars(seams).values() if isinstance(value, Seam)}
    assert declared == {point for patch in EVERY_PATCH for point in patch.hook_points if isinstance(point, Seam)}
    found_at_run_time = {seams.TRAINING_LOOP}  # it is a method of whichever subclass the job builds
    assert declared - found_at_run_time == {seam for upstream in UPSTREAMS for seam in upstream.sites}


def test_every_site_that_a_patch_names_is_in_one_known_package():
    """Otherwise it is never wrapped. A new package goes in `rlpatch.trainers.UPSTREAMS`."""
    sites = [point for patch in EVERY_PATCH for point in patch.hook_points if isinstance(point, Site)]
    assert sites
    assert [site for site in sites if sum(len(upstream.sites_at(site)) for upstream in UPSTREAMS) != 1] == []


@pytest.mark.parametrize("listed", list(itertools.permutations((seams.SCHEDULE, seams.WHOLE_SCHEDULE))))
def test_wrappers_nest_by_seam_and_then_by_patch_with_direct_ones_innermost(listed):
    entered, site = [], Site(f"{__name__}:target")

    def patch(name):
        def noting(label):
            return lambda call: entered.append(f"{name} {label}") or call.proceed()

        return LivePatch(Patch(name, wraps={seam: noting(seam.name) for seam in listed} | site.to(noting("direct"))))

    upstream = Upstream("tests", "tests", {seam: [site] for seam in listed})
    engine = Engine([patch("first"), patch("last")], [upstream], seams.NESTING)
    engine.start()
    target(1)
    engine.stop()
    assert entered == [
        *("last whole_schedule", "first whole_schedule"),
        *("last schedule", "first schedule"),
        *("last direct", "first direct"),
    ]


def test_doctor_reports_a_changed_function_that_a_patch_wraps_directly(shell):
    shell.write("fork/hydra/__init__.py", "")
    shell.write("fork/hydra/core/utils.py", "def run_job(renamed): ...")
    script = """
        import sys
        from rlpatch.tools.cli import main, self_checks

        sys.path.insert(0, "fork")
        self_checks.run_all = lambda **_: {}
        main(["doctor", "--json"])
    """
    reason = json.loads(shell.python(script).stdout)["patches"]["verify"]["reason"]
    assert "hydra.core.utils:run_job does not take config" in reason


def test_timing_is_outside_every_other_patch():
    assert patches.PATCHES[-1].name == "timing"


def test_the_patches_folder_lists_the_patches():
    files = {module.name for module in pkgutil.iter_modules(patches.__path__)}
    assert files == {patch.name for listed in patches.PATCHES for patch in (listed, listed.host) if patch}


def test_only_each_trainers_own_packages_spell_its_sections():
    others = (file for file in (ROOT / "rlpatch").rglob("*.py") if file.parent.name not in ("verl", "skyrl"))
    assert [file for file in others if re.search("actor_rollout_ref|megatron_config", file.read_text())] == []


def test_an_outcomes_details_reach_the_record_and_are_cleared_again():
    process = Process()
    for outcome in (Outcome(State.UNSUPPORTED, "a", 1, Cause.SETTINGS, "b=1", "c=2"), Outcome(State.APPLIED, "d")):
        process.update({"patches": {"pack": outcome.as_dict(whole=True)}})
        assert process.patches["pack"] == outcome
