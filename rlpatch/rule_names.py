"""The launch rules by name. docs/rules.md says what each finds."""

RULES = (
    *("unknown-key", "key-exists", "bad-argument", "bad-value", "missing-setting", "conflicting-settings"),
    *("unread-setting", "fused-kernels", "megatron-fsdp", "group-size"),
    *("parallel-sizes", "batch-sizes", "token-budget", "virtual-pipeline"),
    *("too-big", "crowded-rollout", "too-few-gpus", "small-micro-batches", "eager-rollout"),
    *("stale-weights", "overlap-gradients", "param-gather", "tp-comm-overlap"),
    *("logits-memory", "entropy-chunking", "expandable-segments", "max-connections", "fsdp-fusion"),
    *("autograd-leak", "budget-overrun", "offload-host-peak", "moe-recompute", "micro-batch-hang"),
    *("async-save", "weights-only-resume", "cpu-optimizer-resume", "gathered-save"),
    *("per-token-loss", "partial-offload", "debug-variable", "fixed-later"),
    *("masked-by-pipe", "masked-by-trailing-command", "broken-continuation"),
)
