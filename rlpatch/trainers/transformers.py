"""Hugging Face's `Trainer`, with or without DeepSpeed, and the trainers that derive from it."""

from rlpatch import seams
from rlpatch.core import Site, Upstream

TRAINER = "transformers.trainer:Trainer"
CALLBACKS = "transformers.trainer_callback:CallbackHandler"

TRANSFORMERS = Upstream(
    "transformers",
    "transformers",
    {
        **seams.BEGIN_LOOP.at(Site(f"{CALLBACKS}.on_train_begin")),
        **seams.END_LOOP_STEP.at(Site(f"{CALLBACKS}.on_step_end")),
        **seams.UPDATE.at(Site(f"{TRAINER}.training_step")),
        **seams.MICRO_BATCH.at(Site(f"{TRAINER}.compute_loss")),
        **seams.LOG_PROB.at(Site(f"{TRAINER}.prediction_step")),
    },
)
