"""verl's top-k distillation, on its real workers."""

import functools

import torch

SETTINGS = (
    *("enabled=True", "nnodes=1", "n_gpus_per_node=2", "distillation_loss.loss_mode=forward_kl_topk"),
    *("distillation_loss.topk=3", "teacher_models.teacher_model.inference.name=vllm"),
    "teacher_models.teacher_model.model_path=${actor_rollout_ref.model.path}",
)
TEACHER = tuple(f"++distillation.{setting}" for setting in SETTINGS)


def learn_from_a_teacher():
    """The teacher's server is replaced by its answers."""
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine_workers import ActorRolloutRefWorker

    from tests.harness.verl import workers

    def start(trainer, *args, own=workers.Trainer._start):
        settings = trainer.config.distillation
        trainer.driver.distillation_config = omega_conf_to_dataclass(settings)
        ActorRolloutRefWorker.__init__ = functools.partialmethod(
            ActorRolloutRefWorker.__init__, distillation_config=settings
        )
        return own(trainer, *args)

    def with_answers(rollouts, own=workers._as_batch):
        batch = own(rollouts)
        scores = torch.randn(*batch.batch["input_ids"].shape, 320, generator=torch.Generator().manual_seed(1))
        batch.batch["teacher_logprobs"], batch.batch["teacher_ids"] = scores.mul(2).log_softmax(-1).topk(3)
        return batch

    workers.Trainer._start, workers._as_batch = start, with_answers
