"""Faults on SkyRL's Megatron path that a later release fixes, and that a launch's settings would meet."""

from collections.abc import Iterator

from rlpatch.config.launch import Finding
from rlpatch.trainers.skyrl.job import SkyrlJob


def packed_mamba(job: SkyrlJob) -> Iterator[Finding]:
    """Flag packed samples in a model with Mamba layers, on SkyRL 0.3."""
    if job.is_release("<0.4") and job.megatron and job.model.has_mamba and job.packs_rows:
        message = "Mamba's state runs on from one packed sample into the next, so log-probs and gradients are wrong."
        fix, source = "Set it to false, or use SkyRL 0.4 or later.", "https://github.com/NovaSky-AI/SkyRL/pull/2056"
        yield Finding("fixed-later", "warning", (job.packing_key,), message, fix, source)


CHECKS = (packed_mamba,)
