#!/usr/bin/env bash
# A first job: Qwen2.5-1.5B on GSM8K, with Megatron.
#
# Trainer:  verl 0.9.1, 0.8.0
# Engines:  vllm, sglang
# Hardware: 1x8 GPUs of 80 GB
# Layout:   DP 8. Eight rollout engines share those GPUs.
# Memory:   About 42 GB a GPU in training: 15 of model state, 17 of activations, and 10 of logits, or 2.7 with rlpatch.
# Data:     rlpatch recipe data gsm8k
# Verified: Passes the trainer's config checks, `rlpatch check` and `rlpatch rehearse`. Never run on a GPU or with
#           either engine. The memory is worked out, not measured.
set -euo pipefail

settings=(
  model_engine=megatron  # the default is FSDP
  algorithm.adv_estimator=grpo  # needs no critic
  actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B-Instruct  # small, and already solves enough problems to learn from

  data.train_files="'$HOME/data/rlpatch/gsm8k/train.parquet'"  # see Data, above
  data.val_files="'$HOME/data/rlpatch/gsm8k/test.parquet'"  # likewise
  data.train_batch_size=256  # equal to the mini-batch, so each step is one on-policy update
  data.max_response_length=1024  # a cut-off answer scores zero

  actor_rollout_ref.actor.use_kl_loss=True  # holds the policy near its start
  actor_rollout_ref.actor.use_dynamic_bsz=True  # sizes micro-batches in tokens, which is what memory follows
  actor_rollout_ref.actor.ppo_max_token_len_per_gpu=8192  # few enough that activations need no recomputing

  actor_rollout_ref.rollout.name=vllm  # has no default
  actor_rollout_ref.rollout.n=5  # GRPO compares several responses to each prompt
  actor_rollout_ref.rollout.tensor_model_parallel_size=1  # the model fits one GPU, so splitting only adds traffic

  trainer.total_epochs=5  # 145 steps
  trainer.test_freq=20  # the default never validates after the start
  trainer.save_freq=20  # the default never saves
  trainer.max_actor_ckpt_to_keep=2  # the default keeps them all
  trainer.experiment_name=verl-starter  # names the checkpoint folder, from which verl resumes by itself
  trainer.default_local_dir="'$HOME/ckpts/\${trainer.experiment_name}'"  # the default is relative to each worker
  "trainer.logger=[console]"  # wandb would need a login
)

exec python3 -m verl.trainer.main_ppo "${settings[@]}" "$@"
