"""`rlpatch tune` on a toy job whose engine may run only two samples at once. It needs vLLM, and verl or SkyRL.

On a GPU the trainer's own entry point is run. Without one, the same launch is shrunk as for a rehearsal.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rlpatch.tools.rehearsal import loopback, task

ROOT = Path(__file__).parents[2]
MINUTES = 20
LAUNCHES = {
    "verl": """
        -m verl.trainer.main_ppo model_engine=megatron algorithm.adv_estimator=grpo
        data.train_files={prompts} data.val_files={prompts} data.train_batch_size=8
        data.max_prompt_length=128 data.max_response_length=256 trainer.nnodes=1 trainer.n_gpus_per_node=1
        reward.custom_reward_function.path={reward} actor_rollout_ref.model.path={model}
        actor_rollout_ref.actor.ppo_mini_batch_size=8 actor_rollout_ref.actor.use_dynamic_bsz=True
        actor_rollout_ref.actor.megatron.vanilla_mbridge=True actor_rollout_ref.rollout.name=vllm
        actor_rollout_ref.rollout.n=4 actor_rollout_ref.rollout.tensor_model_parallel_size=1
        actor_rollout_ref.rollout.max_num_seqs=2
    """,
    "skyrl": """
        -m skyrl.train.entrypoints.main_base trainer.strategy=megatron trainer.policy.model.path={model}
        data.train_data=[{prompts}] data.val_data=[{prompts}] environment.env_class=gsm8k trainer.logger=console
        trainer.train_batch_size=8 trainer.policy_mini_batch_size=8 trainer.algorithm.use_kl_loss=false
        trainer.max_prompt_length=128 generator.sampling_params.max_generate_length=256 generator.n_samples_per_prompt=4
        trainer.placement.policy_num_gpus_per_node=1 trainer.placement.ref_num_gpus_per_node=1
        generator.inference_engine.num_engines=1 generator.inference_engine.max_num_seqs=2
    """,
}
WRITE_TASK = """
import pathlib, sys, pyarrow.parquet
from rlpatch.tools.rehearsal import task
files = task.Task(pathlib.Path(sys.argv[1])).write(width=256)
rows = pyarrow.parquet.read_table(files.prompts).to_pylist()
task.write_parquet(files.prompts, [row | {"env_class": "gsm8k", "reward_spec": row["reward_model"]} for row in rows])
"""


def tune(*, on_gpu: bool) -> dict[str, object]:
    """Run it in other processes, which is why it comes before this one takes any of the GPU."""
    trainer = next(filter(importlib.util.find_spec, ("skyrl", "verl")), None)
    if not (trainer and importlib.util.find_spec("vllm")):
        return {"passed": None, "skipped": "it needs vLLM, and verl or SkyRL"}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        # wrapt may be only in the bundle, whose other packages must not hide the trainer's own.
        (folder / "wrapt").symlink_to(Path(importlib.util.find_spec("wrapt").origin).parent)
        paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"), scratch)))
        environment = loopback.environment(folder) | {"PYTHONPATH": paths}
        subprocess.run([sys.executable, "-c", WRITE_TASK, scratch], env=environment, check=True)
        files = task.Task(folder)
        launch = LAUNCHES[trainer].format(prompts=files.prompts, model=files.model, reward=task.__file__).split()
        command = [sys.executable, *launch]
        if not on_gpu:
            from tests.harness import forked_job  # it needs all that `rehearse` does

            command = stack.enter_context(forked_job.commands(trainer, folder))(launch)
        tuning = [sys.executable, "-m", "rlpatch", "tune", "--json", f"--minutes={MINUTES}", "--", *command]
        done = subprocess.run(tuning, env=environment, cwd=folder, stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout)
    return {"passed": any("max_num_seqs" in override for override in result["best"]), "trainer": trainer, **result}
