#!/usr/bin/env python3
"""Write the fingerprints of the trainers' functions that the patches trust, for every supported release.

Usage: fingerprints.py

Read a new release's functions before you run this. They must not read old log-probs between the log-prob pass and the
update, other than for the metrics that `trainers/*/old_log_probs.py` postpones, nor read a prompt's log-probs.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

import environments

DRIVER = "_compute_old_log_prob _compute_ref_log_prob _compute_advantage _update_actor"
ENGINE_WORKERS = "update_actor compute_log_prob compute_ref_log_prob train_mini_batch train_batch infer_batch"
LEGACY_WORKERS = "update_actor compute_log_prob compute_ref_log_prob update_critic compute_values"
BACKEND = "backends/skyrl_train/workers/megatron"
TRUSTED = {
    "verl": {
        "trainer/ppo/ray_trainer.py": f"fit compute_advantage {DRIVER}",
        "trainer/main_ppo_sync.py": f"step compute_advantage_for_multi_trajectories {DRIVER}",
        "trainer/ppo/v1/trainer_base.py": f"step _step_once {DRIVER}",
        "trainer/ppo/v1/utils.py": "compute_advantage_for_multi_trajectories",
        "trainer/ppo/rollout_corr_helper.py": "compute_rollout_correction_and_add_to_batch",
        "workers/engine_workers.py": ENGINE_WORKERS,
        "workers/engine/base.py": "train_batch infer_batch",
        "workers/engine/megatron/transformer_impl.py": "forward_backward_batch",
        "workers/megatron_workers.py": LEGACY_WORKERS,
        "workers/actor/megatron_actor.py": "compute_log_prob update_policy forward_backward_batch",
        "workers/critic/megatron_critic.py": "compute_values update_critic forward_backward_batch",
    },
    "skyrl": {
        "train/trainer.py": "train fwd_logprobs_values_reward _execute_forward_pass compute_advantages_and_returns "
        "train_critic_and_policy _execute_training_step _normalize_advantages apply_reward_kl_penalty",
        f"{BACKEND}/megatron_worker.py": "forward _forward_logprobs forward_backward",
        f"{BACKEND}/megatron_model_wrapper.py": "forward forward_backward_mini_batch loss_func",
    },
}

# `backports` corrects the gradient's scale only if these are unedited.
LOSS_PATH = {
    "workers/engine/megatron/transformer_impl.py": "postprocess_micro_batch_func",
    "workers/actor/megatron_actor.py": "forward_backward_batch",
    "workers/utils/losses.py": "ppo_loss value_loss sft_loss",
    "trainer/ppo/core_algos.py": "agg_loss",
}


def listed_in(folder: Path, table: dict[str, str]) -> Iterator[CodeType]:
    """Yield the code of the table's functions that the release in this folder has."""
    from rlpatch.core.fingerprints import functions_in

    for name, functions in table.items():
        if (file := folder / name).exists():
            module = compile(file.read_bytes(), str(file), "exec")
            yield from (code for code in functions_in(module) if code.co_name in functions.split())


def of_installed_release() -> tuple[str, list[str]]:
    """Return the name of the trainer's release in this environment, and its fingerprints."""
    from rlpatch.core.fingerprints import fingerprint, functions_in
    from rlpatch.core.source import find_release
    from rlpatch.trainers import SKYRL, VERL, known_code

    release, fingerprints = find_release(VERL) or find_release(SKYRL), set()
    for code in listed_in(release.folder, TRUSTED[release.upstream.package]):
        subject = known_code.LOGITS if code.co_name == "loss_func" else known_code.OLD_LOG_PROBS
        fingerprints.add(fingerprint(code, subject))
    for code in listed_in(release.folder, LOSS_PATH):
        fingerprints.update(fingerprint(nested, known_code.LOSS) for nested in functions_in(code))
    return str(release), sorted(fingerprints)


if __name__ == "__main__":
    if sys.argv[1:] == ["--installed"]:
        sys.exit(print(json.dumps(of_installed_release())))
    table = {}
    for name in (*environments.RELEASES, "verl-0.9.0"):
        variables = os.environ | environments.prepare(name)
        release, listed = json.loads(subprocess.check_output(["python", __file__, "--installed"], env=variables))
        table[release] = listed
    lines = ",\n".join(f" {json.dumps(release)}: {json.dumps(listed)}" for release, listed in sorted(table.items()))
    Path(environments.ROOT, "rlpatch/trainers/fingerprints.json").write_text(f"{{\n{lines}\n}}\n")
