#!/usr/bin/env bash
# The launch that `rlpatch demo` rehearses on SkyRL. `rehearsal/demo.py` writes its model and its problems.
settings=(
  trainer.strategy=megatron
  trainer.policy.model.path=model
  data.train_data="[problems.parquet]"
  trainer.train_batch_size=4
  trainer.max_prompt_length=488
  generator.sampling_params.max_generate_length=24

  trainer.algorithm.use_kl_loss=false
  trainer.policy_mini_batch_size=2
  trainer.max_tokens_per_microbatch=1280
  generator.n_samples_per_prompt=4

  trainer.placement.policy_num_gpus_per_node=2
  trainer.placement.ref_num_gpus_per_node=2
  generator.inference_engine.num_engines=2
  trainer.ckpt_interval=-1
  trainer.eval_interval=-1
)

python3 -m skyrl.train.entrypoints.main_base "${settings[@]}"
