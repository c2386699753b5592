#!/usr/bin/env bash
# A first job: Qwen2.5-1.5B on GSM8K, with Megatron.
#
# Trainer:  skyrl 0.5.0, 0.4.0, 0.3.0
# Engines:  vllm
# Hardware: 1x8 GPUs of 80 GB
# Layout:   DP 8. Eight rollout engines share those GPUs.
# Memory:   About 29 GB a GPU in training: 12 of model state, 2 of activations, and 14.9 of logits, or 4.1 with rlpatch.
# Data:     rlpatch recipe data gsm8k
# Verified: Passes the trainer's config checks, `rlpatch check` and `rlpatch rehearse`. Never run on a GPU or with
#           vLLM. The memory is worked out, not measured.
set -euo pipefail

# The model, GRPO with a KL loss, five responses to a prompt, and the GSM8K reward are SkyRL's defaults.
settings=(
  trainer.strategy=megatron  # the default is FSDP, where rlpatch does little

  data.train_data="['$HOME/data/rlpatch/gsm8k/train.parquet']"  # see Data, above
  data.val_data="['$HOME/data/rlpatch/gsm8k/test.parquet']"  # likewise
  trainer.train_batch_size=256  # equal to the mini-batch, so each step is one on-policy update

  trainer.placement.policy_num_gpus_per_node=8  # see Hardware, above
  trainer.placement.ref_num_gpus_per_node=8  # the same GPUs, in turn
  trainer.micro_train_batch_size_per_gpu=8  # room for `prefix` to keep a prompt's five samples together
  trainer.micro_forward_batch_size_per_gpu=8  # the same, so that old and new log-probs round alike

  generator.inference_engine.num_engines=8  # shared GPUs must each hold a part of an engine
  generator.batched=true  # one turn, so a whole batch can be one request

  trainer.epochs=5  # 145 steps
  trainer.eval_interval=20  # validating takes about as long as sampling a step
  trainer.max_ckpts_to_keep=2  # the default keeps them all
  trainer.ckpt_path="'$HOME/ckpts/skyrl-starter'"  # SkyRL resumes from whatever is in this folder
  trainer.logger=console  # wandb would need a key
)

exec python3 -m skyrl.train.entrypoints.main_base "${settings[@]}" "$@"
