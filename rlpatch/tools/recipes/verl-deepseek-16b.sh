#!/usr/bin/env bash
# DeepSeek-V2-Lite, a 16B MoE, on GSM8K, with Megatron.
#
# Trainer:  verl 0.9.1
# Engines:  sglang, vllm
# Hardware: 2x8 GPUs of 80 GB
# Layout:   DP 16, with EP 8 inside each node. Eight rollout engines of TP 2 share those GPUs.
# Memory:   About 40 GB a GPU in training: 31 of model state, 2 of activations, and 6.7 of logits, or 1.8 with rlpatch.
#           Offloading takes about 200 GB of each node's RAM.
# Data:     rlpatch recipe data gsm8k
# Verified: Passes the trainer's config checks, `rlpatch check` and `rlpatch rehearse`. Never run on a GPU or with
#           either engine. The memory is worked out, not measured.
set -euo pipefail

settings=(
  model_engine=megatron  # the default is FSDP, which has no expert parallelism
  algorithm.adv_estimator=grpo  # needs no critic
  actor_rollout_ref.model.path=deepseek-ai/DeepSeek-V2-Lite-Chat  # transformers knows it, so no remote code is run

  data.train_files="'$HOME/data/rlpatch/gsm8k/train.parquet'"  # see Data, above
  data.val_files="'$HOME/data/rlpatch/gsm8k/test.parquet'"  # likewise
  data.train_batch_size=256  # equal to the mini-batch, so routing does not drift between sampling and the update
  data.max_response_length=1024  # a cut-off answer scores zero

  actor_rollout_ref.actor.use_kl_loss=True  # holds the policy near its start
  actor_rollout_ref.actor.use_dynamic_bsz=True  # sizes micro-batches in tokens, which is what memory follows
  actor_rollout_ref.actor.ppo_max_token_len_per_gpu=8192  # leaves room for a rank whose experts draw extra tokens
  actor_rollout_ref.actor.megatron.expert_model_parallel_size=8  # 8 of the 64 experts each; tokens stay in the node
  actor_rollout_ref.actor.megatron.override_transformer_config.recompute_granularity=full  # activations follow routing
  actor_rollout_ref.actor.megatron.override_transformer_config.recompute_method=uniform  # full needs a method
  actor_rollout_ref.actor.megatron.override_transformer_config.recompute_num_layers=1  # keeps one layer's at a time
  ++actor_rollout_ref.actor.megatron.override_transformer_config.q_lora_rank=null  # Megatron-Bridge 0.3 would use 512
  actor_rollout_ref.actor.megatron.param_offload=True  # makes room for the engine; the reference model follows suit
  actor_rollout_ref.actor.megatron.optimizer_offload=True  # likewise

  actor_rollout_ref.rollout.name=sglang  # has no default
  actor_rollout_ref.rollout.n=5  # GRPO compares several responses to each prompt
  actor_rollout_ref.rollout.gpu_memory_utilization=0.6  # 16 GB of weights a GPU, and a million tokens of cache

  trainer.nnodes=2  # see Hardware, above
  trainer.total_epochs=10  # 290 steps
  trainer.test_freq=20  # the default never validates after the start
  trainer.save_freq=20  # the default never saves
  trainer.max_actor_ckpt_to_keep=2  # each is about 220 GB, and the default keeps them all
  trainer.experiment_name=verl-deepseek-16b  # names the checkpoint folder, from which verl resumes by itself
  trainer.default_local_dir="'$HOME/ckpts/\${trainer.experiment_name}'"  # the default is relative to each worker
  "trainer.logger=[console]"  # wandb would need a login
)

exec python3 -m verl.trainer.main_ppo "${settings[@]}" "$@"
