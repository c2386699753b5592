#!/usr/bin/env bash
# Qwen3-30B-A3B, an MoE, thinking for up to 16k tokens on DAPO-Math, with Megatron.
#
# Trainer:  skyrl 0.5.0, 0.4.0, 0.3.0
# Engines:  vllm
# Hardware: 4x8 GPUs of 80 GB
# Layout:   TP 4 x DP 8, with EP 8 inside each node. Eight rollout engines of TP 4 share those GPUs.
# Memory:   About 44 GB a GPU in training: 36 of model state, 2 of activations, and 5.3 of logits, or 1.5 with rlpatch.
#           Offloading takes about 160 GB of each node's RAM.
# Data:     rlpatch recipe data dapo-math
# Verified: Passes the trainer's config checks, `rlpatch check` and `rlpatch rehearse`. Never run on a GPU or with
#           vLLM. The memory is worked out, not measured.
set -euo pipefail

settings=(
  trainer.strategy=megatron  # the default is FSDP, which has no expert parallelism
  trainer.policy.model.path=Qwen/Qwen3-30B-A3B  # has 40,960 positions, enough for these lengths
  trainer.algorithm.use_kl_loss=false  # saves a second 30B model, and lets `skip` leave out groups with equal rewards
  trainer.algorithm.off_policy_correction.tis_ratio_type=token  # vLLM and Megatron route some tokens differently

  data.train_data="['$HOME/data/rlpatch/dapo-math/train.parquet']"  # see Data, above
  data.val_data="['$HOME/data/rlpatch/dapo-math/test.parquet']"  # likewise
  environment.env_class=aime  # scores the "Answer:" line that these prompts ask for
  trainer.max_prompt_length=1024  # competition problems run longer than the default
  generator.sampling_params.max_generate_length=16384  # this model thinks at length before it answers
  generator.n_samples_per_prompt=8  # hard problems need more tries before one succeeds
  trainer.train_batch_size=256  # 2,048 long responses a step
  trainer.policy_mini_batch_size=128  # two updates for each costly rollout

  trainer.placement.policy_num_nodes=4  # see Hardware, above
  trainer.placement.policy_num_gpus_per_node=8  # likewise
  trainer.policy.megatron_config.tensor_model_parallel_size=4  # quarters the logits; four KV heads allow no more
  trainer.policy.megatron_config.expert_model_parallel_size=8  # 16 of the 128 experts each; tokens stay in the node
  trainer.policy.megatron_config.expert_tensor_parallel_size=1  # experts 768 wide are too small to split
  trainer.max_tokens_per_microbatch=17408  # prompt plus response; sizes micro-batches by what memory follows

  generator.inference_engine.num_engines=8  # shared GPUs must each hold a part of an engine
  generator.inference_engine.tensor_parallel_size=4  # 15 GB of weights a GPU, and one KV head each
  generator.inference_engine.gpu_memory_utilization=0.85  # caches about 115 full responses, once the sync is over
  generator.batched=true  # one turn, so a whole batch can be one request

  trainer.epochs=3  # about 200 steps
  trainer.eval_interval=20  # validation waits for its longest response
  trainer.max_ckpts_to_keep=2  # each is about 430 GB, and the default keeps them all
  trainer.ckpt_path="'$HOME/ckpts/skyrl-qwen3-30b-a3b'"  # SkyRL resumes from whatever is in this folder
  trainer.logger=console  # wandb would need a key
)

exec python3 -m skyrl.train.entrypoints.main_base "${settings[@]}" "$@"
