"""The smallest faults that `verify` finds in bf16, on real workers with two DP ranks. Each is made ever smaller."""

import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import in_turn

import rlpatch
from rlpatch.core.hook import running
from rlpatch.tools.rehearsal.ranks import fork_ranks
from rlpatch.tools.rehearsal.task import Task
from tests.harness.layout import Layout

sys.path.insert(0, str(Path(__file__).parents[1]))

# The first of each must be found. Rows are those of the batch, of which one is dropped.
SIZES = {
    "denominator": [(share, 32) for share in (0.05, 0.02, 0.01, 0.005, 0.002)],
    "dropped row": [(1, rows) for rows in (32, 128, 512)],
    "wrong prefix": [(1, 32)],
    "missing reduction": [(1, 32)],
}


def verdict(task: Task, fault: str, size: float, rows: int) -> Any:
    from tests.harness.rollouts import make_groups
    from tests.integration.workers import checks, planted

    in_turn.silence()
    planted.FAULTS[fault][1](size)
    rlpatch.apply(timing=False, overlap={"bucket_size": 20_000})
    overrides = (*in_turn.batching(rows, 2, False), in_turn.by_tokens(1200), *checks.BF16)
    workers = importlib.import_module(f"tests.harness.{in_turn.TRAINER}.workers")
    workers.Trainer(task, Layout(dp=2, overrides=overrides)).step(make_groups(0, 40, 12, 0.25, rows // 4))
    return running["verify"].state.last


def main() -> int:
    given, missed = in_turn.begin(__doc__, width=64, repeats=1), False
    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder)).write(width=given.width)
        for fault, sizes in SIZES.items():
            for size, rows in sizes if given.only.search(fault) else ():
                found = fork_ranks(2, lambda: verdict(task, fault, size, rows), 1800)[0]  # noqa: B023 - called at once
                print(f"{fault} of {size}, {rows} rows: {found.verdict}; gap {found.gap:.3f}, noise {found.noise:.3f}")
                if found.verdict != "differs":
                    missed |= (size, rows) == sizes[0]
                    break
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
