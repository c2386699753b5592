"""A sound launch for each trainer and backend, which tests then change."""

import shlex

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))
MEGATRON = f"{ACTOR}.megatron"
POLICY = "trainer.policy.megatron_config"

VERL = f"""algorithm.adv_estimator=grpo data.train_batch_size=64 data.max_prompt_length=512
data.max_response_length=1536 {MODEL}.path=Qwen/Qwen2.5-3B
{ACTOR}.ppo_mini_batch_size=16 {ACTOR}.ppo_micro_batch_size_per_gpu=2 {ROLLOUT}.name=vllm {ROLLOUT}.n=4
{ROLLOUT}.log_prob_micro_batch_size_per_gpu=2 trainer.n_gpus_per_node=8 trainer.nnodes=1"""
SKYRL = """trainer.train_batch_size=64 trainer.policy_mini_batch_size=16 generator.n_samples_per_prompt=4
trainer.placement.policy_num_gpus_per_node=8 trainer.placement.ref_num_gpus_per_node=8
generator.inference_engine.num_engines=8 trainer.policy.model.path=Qwen/Qwen2.5-3B"""
LAUNCHES = {
    "fsdp": ("python3 -m verl.trainer.main_ppo", f"{VERL} {MODEL}.use_remove_padding=True"),
    "megatron": ("python3 -m verl.trainer.main_ppo --config-name=ppo_megatron_trainer", VERL),
    "skyrl": ("uv run --isolated --extra fsdp -m skyrl.train.entrypoints.main_base", SKYRL),
    "skyrl-megatron": ("uv run -m skyrl.train.entrypoints.main_base", f"{SKYRL} trainer.strategy=megatron"),
    "lm": (
        "torchrun --nproc_per_node 8 pretrain_gpt.py",
        "--num-layers=8 --seq-length=2048 --micro-batch-size=2 --global-batch-size=64",
    ),
}


def script(kind, changes=""):
    """Return a launch script with `changes` added, one argument to a line. A name in capitals is exported above it."""
    command, arguments = LAUNCHES[kind]
    words = [*arguments.split(), *shlex.split(changes)]
    exports = [f"export {word}\n" for word in words if word.partition("=")[0].isupper()]
    words = [shlex.quote(word) for word in words if not word.partition("=")[0].isupper()]
    return "".join(exports) + " \\\n  ".join([command, *words]) + "\n"
