"""Every declared site, against this release's source."""

import ast
import functools

import pytest

from rlpatch.bootstrap.workers import BOOTSTRAP
from rlpatch.core.source import find_release
from rlpatch.patches import PATCHES, batching
from rlpatch.trainers import MEGATRON, RAY, TORCH
from rlpatch.trainers.tested import TESTED
from tests.support import RELEASE, ROOT, claims, support_table

RELEASES = [RELEASE, *map(find_release, (MEGATRON, RAY, TORCH))]
POINTS = dict.fromkeys(point for patch in (BOOTSTRAP, batching.HOST, *PATCHES) for point in patch.hook_points)
EXPECTED = [
    pytest.param(release, site, id=site.target.partition(":")[2])
    for release in RELEASES
    for point in POINTS
    for site in release.upstream.sites_at(point)
    if release.expects(site)
]


@functools.cache
def names_used_in(folder):
    """A definition is not a use. Strings count, because both trainers call their workers by name."""
    used = set()
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Attribute):
                used.add(node.attr)
            elif isinstance(node, ast.Name):
                used.add(node.id)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
                used.add(node.value.rpartition(".")[2])
            elif isinstance(node, ast.With):
                used.update(("__enter__", "__exit__"))
    return used


@pytest.mark.parametrize(("release", "site"), EXPECTED)
def test_the_site_exists_and_something_calls_it(release, site):
    assert release.problem(site) is None
    if release.upstream not in (RAY, TORCH):  # users call those
        used, (*owner, function) = names_used_in(release.folder) | names_used_in(RELEASE.folder), site.path
        # SkyRL 0.4 reaches it through Megatron-Bridge, which is installed beside megatron-core.
        assert used.issuperset([function]) or function in names_used_in(release.folder.parent / "bridge")
        # An engine is reached through a registry, under a name of the config's.
        assert not owner or owner[0] in used or "Engine" in owner[0]


def test_the_support_table_has_every_release_and_claims_no_gpu():
    table, matrix = support_table(), (ROOT / "scripts/environments.py").read_text().partition("RELEASES = ")[2]
    assert claims()["Megatron workers"] == "CPU"
    assert list(table) == [f"{trainer} {version}" for trainer, versions in TESTED.items() for version in versions]
    assert all(f'"{release.replace(" ", "-")}": [' in matrix for release in table)
    assert {grade for column in table.values() for grade in column.values()} <= {"CPU", "source", "no", "\N{EN DASH}"}


def test_each_row_of_the_support_table_selects_tests():
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    assert [feature for feature in claims() if f'claimed("{feature}")' not in tests] == []


def test_the_manual_shows_the_support_table():
    table, manual = support_table(), (ROOT / "docs/support.md").read_text()
    for feature in claims():
        grades = [column[feature] for column in table.values()]
        assert (f"| {feature} | {' | '.join(grades)} |" in manual) == (set(grades) != {"CPU"})  # a sentence has those
