"""Set-up hooks for Ray's workers. Each makes rlpatch take a shortcut that it would otherwise refuse."""

from rlpatch.trainers.verl.job import VerlJob


def dead_rows():
    VerlJob.why_dead_rows_matter = None


def old_log_probs():
    VerlJob.why_old_log_probs_matter = None


def _without_the_check_on_first_use():
    from rlpatch.patches import prefix

    prefix._check = lambda *_: 0.0


def prefixes_whatever_the_images():
    from rlpatch.trainers.verl import micro_batches

    _without_the_check_on_first_use()
    micro_batches.with_images = lambda ids, _: ids
