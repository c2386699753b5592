"""What `pack` and `autotune` both need of a job, since both move rows between micro-batches."""

from dataclasses import replace

from rlpatch.core import Decision, NotNeeded, Options, StandDown
from rlpatch.job import UNKNOWN_WORKERS, Job

BY_ROWS = "micro-batches are set by rows, not by a token budget"
ON_ANOTHER_RANK = StandDown("on another rank, the loss depends on how rows are grouped")


def on_token_budget(job: Job, patch: str, options: Options) -> Decision | None:
    """Why that patch does not act, if it does not."""
    if not job.has_known_workers:
        return UNKNOWN_WORKERS
    if not (job.has_token_budget or job.packs_late):
        if job.regroups:
            return NotNeeded(f"{BY_ROWS}, and rows keep their padding", unless=f"{job.packing_key}=True")
        return NotNeeded(BY_ROWS, unless=job.sets_token_budget)
    grouping = None if options["force"] else job.why_weights_fall_short
    return grouping and replace(grouping.overridden_by(f"{patch}.force"), doubt=job.router_doubt)
