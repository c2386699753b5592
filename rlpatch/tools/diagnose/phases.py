"""What each trainer's timers mean. Findings keep the names that the user's own log has."""

# The timers that hold the backward pass, the most specific first.
TRAINING = (
    *("backward", "backward-compute", "bwd", "update_actor", "policy_train", "train_critic_and_policy"),
    *("forward-backward", "update_critic", "critic_train"),
)
POLICY_UPDATE = ("update_actor", "policy_train")
FORWARD = (
    *("forward", "forward-compute", "fwd", "old_log_prob", "fwd_logprobs_values_reward", "log_prob"),
    *("ref", "RefPolicy", "values"),
)
# A backward pass, and the forward pass of the same micro-batches.
SAME_BATCHES = {"backward": "forward", "backward-compute": "forward-compute", "bwd": "fwd"}
ROLLOUT = ("rollout", "gen", "generate", "gen_max", "wait_for_generation_buffer", "wait_prev_gen")
WAITS = ("wait_for_generation_buffer", "wait_prev_gen")  # for an asynchronous rollout
WEIGHT_SYNC = ("update_weights", "sync_weights", "param_sync", "sync_rollout_weights")
LOG_PROBS = ("old_log_prob", "fwd_logprobs_values_reward", "ref", "RefPolicy")  # the policy's, then the reference's
# Their time follows what was generated, in ways that no token count captures.
FOLLOW_THE_TEXT = (*ROLLOUT, "reward", "adv", "postprocess_generator_output")
# What a rank computes by itself. The rest is shared work, such as a weight sync, in which ranks have different parts.
COMPUTE = (
    *("forward", "backward", "log_prob", "grad_norm", "optimizer", "train_other"),
    *("forward-compute", "backward-compute"),
)

SAVES = ("save_checkpoint", "save_checkpoints")  # of what a job can resume from
PAUSES = {
    **dict.fromkeys(("testing", "eval", "evaluate", "eval-time", "validation", "validate"), "validation"),
    "wait_last_valid": "validation",
    **dict.fromkeys((*SAVES, "save_hf_model", "checkpoint"), "checkpoint"),
    **dict.fromkeys(("save-checkpoint", "save-checkpoint-non-persistent"), "checkpoint"),
}
# Timers inside generation, and the figures that they are kept as.
INSIDE_GENERATION = {
    "generate_sequences": "generating",
    "generation_timing/max": "generating_max",
    "reshard": "reshard",
    **{f"agent_loop/generate_sequences/{stat}": f"request_{stat}" for stat in ("mean", "max")},
    "agent_loop/tool_calls/mean": "mean_tools",
    "agent_loop/slowest/tool_calls": "slowest_tools",
    "agent_loop/compute_score/mean": "mean_reward",
    "agent_loop/slowest/compute_score": "slowest_reward",
    "agent_loop/slowest/response_length": "slowest_length",
}
# A timer that lies inside another, or outside the step, would be counted twice.
LEFT_OUT = {
    *("start_profile", "stop_profile", "dump_rollout_generations"),
    *("cleanup_old_checkpoints", "run_training", "sync_weights_only_transfer", "load-checkpoint", "batch-generator"),
    *("generate_async", "wait_for_enough_samples", "eval_generate", "log_eval_results", "dump_eval_results"),
    *("bwd_inner", "bwd_allreduce", "backward_inner", "backward_allreduce"),
}
LEFT_OUT_PREFIXES = ("optimizer-", "optimizer_")
# Each key contains other timers, and is dropped where its value is logged.
WHOLE_OF = {"train_critic_and_policy": "policy_train", "forward-backward": "backward-compute"}
# Each key lies inside its value, and is dropped where that is logged.
INSIDE = dict.fromkeys(
    ("all-grads-sync", "layernorm-grads-all-reduce", "embedding-grads-all-reduce"), "forward-backward"
) | {"params-all-gather": "optimizer"}
OVERLAPPING = ("rollout_wake", "rollout_sleep", "weight_transfer")  # a rank's timers that lie inside its phases
