"""Set-up hooks for Ray's workers. Each makes rlpatch take a shortcut that it would otherwise refuse."""

from rlpatch.trainers.verl.job import VerlJob


def dead_rows():
    VerlJob.why_dead_rows_matter = None


def old_log_probs():
    VerlJob.why_old_log_probs_matter = None
