"""Hugging Face's `Trainer`, with or without DeepSpeed, and the trainers that derive from it."""

from rlpatch.core import Seam, Site, Upstream

TRAINER = "transformers.trainer:Trainer"
CALLBACKS = "transformers.trainer_callback:CallbackHandler"

TRANSFORMERS = Upstream(
    "transformers",
    "transformers",
    {
        Seam.BEGIN_LOOP: [Site(f"{CALLBACKS}.on_train_begin")],
        Seam.END_LOOP_STEP: [Site(f"{CALLBACKS}.on_step_end")],
        Seam.UPDATE: [Site(f"{TRAINER}.training_step")],
        Seam.MICRO_BATCH: [Site(f"{TRAINER}.compute_loss")],
        Seam.LOG_PROB: [Site(f"{TRAINER}.prediction_step")],
    },
)
