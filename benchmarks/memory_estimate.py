"""`check`'s estimate of the peak, beside the bytes that the rehearsed device counts in stock's real workers, in bf16.

    scripts/environments.py verl-0.9.1 python benchmarks/memory_estimate.py
    scripts/environments.py skyrl-0.5.0 python benchmarks/memory_estimate.py

Samples have their full length. `resting` is what stays on the device for the rollout, without the engine.

The model is 256 wide. The formula was tuned on these cases, all but the selective ones, so they show its best.
"""

import gc
import importlib
import os
import sys
import tempfile
from pathlib import Path

import in_turn
from in_turn import TRAINER, setting

from rlpatch.job import Observed
from rlpatch.tools.check.memory.estimate import estimate
from rlpatch.tools.check.memory.phases import total
from rlpatch.tools.rehearsal.cpu import memory
from rlpatch.tools.rehearsal.ranks import fork_ranks
from rlpatch.tools.rehearsal.task import Task
from tests.harness.layout import Layout

sys.path.insert(0, str(Path(__file__).parents[1]))

ROWS, PROMPT, RESPONSE, VOCABULARY, NEAR, MIB = 8, 32, 224, 2048, 0.1, 1 << 20


def cases() -> dict[str, tuple[dict[str, int], list[str], int]]:
    """A layout, settings, and the number of experts."""
    from tests.integration.workers.checks import for_actor_and_ref

    def model(*settings: str) -> list[str]:
        sections = ("actor.megatron.override_transformer_config", "policy.megatron_config.transformer_config_kwargs")
        return [setting(*(f"{section}.{text}" for section in sections)) for text in settings]

    def selective(modules: str) -> list[str]:
        return [*stored, *model("recompute_granularity=selective", f"recompute_modules=[{modules}]")]

    full = model("recompute_granularity=full", "recompute_method=uniform", "recompute_num_layers=1")
    stored = model("recompute_granularity=null", "recompute_method=null", "recompute_num_layers=null")
    ep = [
        setting(
            *(f"{section}.expert_model_parallel_size=2" for section in ("actor.megatron", "policy.megatron_config"))
        )
    ]
    fsdp = [*for_actor_and_ref("strategy=fsdp2"), setting("actor.use_kl_loss=False", "")]
    found = {
        "one rank": ({}, stored, 0),
        "DP 2": ({"dp": 2}, stored, 0),
        "TP 2": ({"tp": 2}, stored, 0),
        "PP 2": ({"pp": 2}, stored, 0),
        "DP 2, offload": ({"dp": 2, "offload": True}, stored, 0),
        "DP 2, recomputed": ({"dp": 2}, full, 0),
        "TP 2, PP 2, offload, recomputed": ({"tp": 2, "pp": 2, "offload": True}, full, 0),
        "MoE, EP 2": ({"dp": 2}, [*stored, *ep], 16),
        "selective mlp": ({}, selective("mlp"), 0),
        "MoE, selective moe_act": ({}, selective("moe_act"), 16),
        "MoE, EP 2, selective moe": ({"dp": 2}, [*selective("core_attn,layernorm,moe"), *ep], 16),
    }
    return found | ({"FSDP 2, recomputed": ({"dp": 2}, fsdp, 0)} if TRAINER == "verl" else {})


def measure(task: Task, layout: Layout) -> tuple[int, int, float, float]:
    import torch

    from tests.harness.rollouts import Rollouts

    in_turn.silence()
    os.environ[memory.SIZE_VARIABLE] = str(1 << 36)
    memory.count_in_this_thread()
    trainer = importlib.import_module(f"tests.harness.{TRAINER}.workers").Trainer(task, layout)
    texts = (list(torch.randint(1, 257, (ROWS, length))) for length in (PROMPT, RESPONSE))
    batch, device = Rollouts(*texts, torch.ones(ROWS)), memory.counter()
    if TRAINER == "verl" and not trainer.config.actor_rollout_ref.actor.use_kl_loss:
        trainer.worker.ref = None  # FSDP keeps it on the host, which the rehearsed device cannot tell
        gc.collect()
    trainer.step(batch)  # Adam makes its state in the first step
    device.peak = device.allocated
    trainer.step(batch)
    peak = device.peak
    with memory.on_host():
        trainer.sync_weights()
    if TRAINER == "skyrl":  # the rehearsal's workers are told so apart from their config
        trainer.config.trainer.placement.colocate_all = layout.offload
    job = importlib.import_module(f"rlpatch.trainers.{TRAINER}.job").live_job(trainer.config, Observed())
    phases = estimate(job).phases
    resting = total(phases.pop("rollout") | {"rollout": 0})
    return peak, device.allocated, max(map(total, phases.values())), resting


def main() -> int:
    given, missed = in_turn.begin(__doc__, width=256, repeats=1), False
    from tests.integration.workers.checks import BF16, by_rows

    lengths = {
        "verl": [f"data.max_prompt_length={PROMPT}", f"data.max_response_length={RESPONSE}"],
        "skyrl": [f"trainer.max_prompt_length={PROMPT}", f"generator.sampling_params.max_generate_length={RESPONSE}"],
    }[TRAINER]
    log_probs = [setting(f"{role}.log_prob_micro_batch_size_per_gpu=4", "") for role in ("rollout", "ref")]
    common = [
        *in_turn.batching(ROWS, 1, TRAINER == "verl"),
        *by_rows(4),
        *lengths,
        *(log_probs if TRAINER == "verl" else []),
    ]
    for name, (shape, overrides, experts) in cases().items():
        if given.only.search(name):
            with tempfile.TemporaryDirectory() as folder:
                task = Task(Path(folder)).write(experts, given.width, VOCABULARY)
                layout = Layout(**shape, overrides=(*common, *BF16 * ("FSDP" not in name), *overrides))
                ranks = fork_ranks(layout.ranks, lambda: measure(task, layout), 1800)  # noqa: B023 - called at once
            peak, resting, foreseen, foreseen_resting = (max(by_rank) / MIB for by_rank in zip(*ranks, strict=True))
            print(
                f"{in_turn.RELEASE}, {name}: counted {peak:.1f} MiB, estimated {foreseen:.1f} "
                f"({foreseen / peak - 1:+.1%}); resting {resting:.1f}, estimated {foreseen_resting:.1f}",
                flush=True,
            )
            missed |= abs(foreseen / peak - 1) > NEAR or abs(foreseen_resting - resting) > NEAR * peak
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
