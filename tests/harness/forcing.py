"""Make rlpatch take a shortcut that it would refuse, so that a test can show why it refuses."""

from dataclasses import replace

from rlpatch.batching.objections import SHORTCUTS, Objections


def allow(*shortcuts):
    """Drop every objection to these shortcuts, whether from the settings, the probe or a replayed loss."""
    cleared = dict.fromkeys(shortcuts or SHORTCUTS)
    implied, from_tally = Objections.implied, Objections.from_tally
    Objections.implied = lambda self: replace(implied(self), **cleared)
    Objections.from_tally = lambda texts: replace(from_tally(texts), **cleared)


def dead_rows():
    """Force `skip` to drop masked and zero-advantage samples."""
    allow("repack", "drop_masked", "drop_zero_advantage")


def old_log_probs():
    """Force `skip` to take verl's old log-probs from the update's own forward pass."""
    from rlpatch.trainers.verl.job import VerlJob

    VerlJob.old_log_probs_blocker = None
    allow("reuse_forward")
