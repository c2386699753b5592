"""A restart that went back further than the newest checkpoint, though nobody asked it to."""

from collections.abc import Iterator

from rlpatch.tools.diagnose.finding import Finding
from rlpatch.tools.diagnose.table import Setback, Steps

FIX = (
    "Check that `trainer.default_local_dir` (SkyRL: `trainer.ckpt_path`) is the same at each start, on storage that "
    "every node shares and that outlives the job. If saves are asynchronous, check that they are finalized. "
    "To get the steps back, resume from the newest whole checkpoint by its path."
)


def detect(steps: Steps) -> Iterator[Finding]:
    """Yield a finding on the restart that lost most.

    Going back by one checkpoint is only a note, since a job can be killed while it still writes the newest.
    """
    if not steps.setbacks:
        return
    worst = max(steps.setbacks, key=lambda setback: (_is_fault(setback), setback.lost_s))
    lost_s = sum(setback.lost_s for setback in steps.setbacks)
    went_on = f"resumed from step {worst.resumed:,}" if worst.resumed else "found no checkpoint and began again"
    message = (
        f"The job reached step {worst.reached:,} and had saved at step {worst.unused_saves[-1]:,}. "
        f"After a restart it {went_on}, so {worst.reached - worst.resumed:,} steps were lost."
    )
    if len(steps.setbacks) > 1:
        message += f" It is the worst of {len(steps.setbacks):,} such restarts."
    yield Finding(
        "lost_progress",
        fault=_is_fault(worst),
        phase="step",
        message=message,
        fix=FIX,
        evidence={"reached": worst.reached, "resumed": worst.resumed, "last_saved": worst.unused_saves[-1]},
        lost_s=lost_s or None,
        share=min(lost_s / worst.logged_s, 1) if lost_s else None,
    )


def _is_fault(setback: Setback) -> bool:
    return len(setback.unused_saves) > 1 or not setback.resumed
