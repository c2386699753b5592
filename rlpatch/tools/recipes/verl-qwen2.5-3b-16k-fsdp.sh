#!/usr/bin/env bash
# Qwen2.5-3B with responses of 16k tokens, on DAPO-Math, with FSDP.
#
# Trainer:  verl 0.9.1, 0.8.0
# Engines:  vllm, sglang
# Hardware: 2x8 GPUs of 80 GB
# Layout:   FSDP over all 16. Sixteen rollout engines share those GPUs.
# Memory:   About 13 GB a GPU in training: 4 of model state and 9 of activations. The logits are never held whole.
# Data:     rlpatch recipe data dapo-math
# Verified: Passes the trainer's config checks, `rlpatch check` and `rlpatch rehearse`. Never run on a GPU or with
#           either engine. The memory is worked out, not measured.
set -euo pipefail

settings=(
  algorithm.adv_estimator=grpo  # needs no critic
  actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct  # has 32,768 positions, enough for these lengths
  actor_rollout_ref.model.use_fused_kernels=True  # never holds all the logits, of which each copy would be 10.6 GB

  data.train_files="'$HOME/data/rlpatch/dapo-math/train.parquet'"  # see Data, above
  data.val_files="'$HOME/data/rlpatch/dapo-math/test.parquet'"  # likewise
  data.max_prompt_length=1024  # competition problems run longer than the default
  data.filter_overlong_prompts=True  # drops those that are longer still
  data.max_response_length=16384  # room for long reasoning

  actor_rollout_ref.actor.use_kl_loss=True  # holds the policy near its start
  actor_rollout_ref.actor.use_dynamic_bsz=True  # sizes micro-batches in tokens, which is what memory follows
  actor_rollout_ref.actor.ppo_max_token_len_per_gpu=34816  # two full sequences; too many without the fused kernels

  actor_rollout_ref.rollout.name=vllm  # has no default
  actor_rollout_ref.rollout.n=5  # GRPO compares several responses to each prompt
  actor_rollout_ref.rollout.tensor_model_parallel_size=1  # the model fits one GPU, so splitting only adds traffic
  actor_rollout_ref.rollout.gpu_memory_utilization=0.85  # caches about 90 full responses, and is freed for training

  trainer.nnodes=2  # see Hardware, above
  trainer.total_epochs=15  # about 240 steps of 1,024 prompts
  trainer.test_freq=20  # the default never validates after the start
  trainer.save_freq=20  # the default never saves
  trainer.max_actor_ckpt_to_keep=2  # the default keeps them all
  trainer.experiment_name=verl-qwen2.5-3b-16k-fsdp  # names the checkpoint folder, from which verl resumes by itself
  trainer.default_local_dir="'$HOME/ckpts/\${trainer.experiment_name}'"  # the default is relative to each worker
  "trainer.logger=[console]"  # wandb would need a login
)

exec python3 -m verl.trainer.main_ppo "${settings[@]}" "$@"
