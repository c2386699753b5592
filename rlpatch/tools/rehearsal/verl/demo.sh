#!/usr/bin/env bash
# The launch that `rlpatch demo` rehearses on verl. `rehearsal/demo.py` writes its model and its problems.
settings=(
  algorithm.adv_estimator=grpo
  actor_rollout_ref.model.path=model
  data.train_files=problems.parquet
  data.train_batch_size=4
  data.max_prompt_length=488
  data.max_response_length=24

  actor_rollout_ref.actor.ppo_mini_batch_size=2
  actor_rollout_ref.actor.use_dynamic_bsz=True
  actor_rollout_ref.actor.ppo_max_token_len_per_gpu=1280
  actor_rollout_ref.actor.megatron.use_mbridge=True
  actor_rollout_ref.actor.megatron.vanilla_mbridge=True
  actor_rollout_ref.rollout.name=vllm
  actor_rollout_ref.rollout.n=4

  trainer.nnodes=1
  trainer.n_gpus_per_node=2
)

# The argument chooses Megatron: model_engine=megatron, or before verl 0.8, --config-name=ppo_megatron_trainer.
python3 -m verl.trainer.main_ppo "$@" "${settings[@]}"
