"""Which of verl's losses change when rows go to other ranks or micro-batches. None means that it does not."""

from typing import Any

SEQUENCE_MEANS = ("seq-mean-token-sum", "seq-mean-token-mean")
# Each scores a token or a sequence alone, then leaves the reduction to agg_loss.
PLAIN_LOSSES = ("vanilla", "gspo", "sapo", "gpg", "cispo", "dppo_tv", "dppo_kl", "dro")
FLOORED_COUNTS = "with calculate_per_token_loss and CP, verl rounds each micro-batch's token count down"
MASKED_ROWS = "the legacy workers leave fully masked rows out of each micro-batch's mean"


def _policy_loss(actor: Any) -> str | None:
    mode = (actor.get("policy_loss") or {}).get("loss_mode", "vanilla")
    return None if mode in PLAIN_LOSSES else f"the {mode} policy loss looks across a micro-batch"


def on_engines(actor: Any) -> str | None:
    """These divide by the whole mini-batch's token or row count."""
    mode = actor.loss_agg_mode
    if mode == "seq-mean-token-sum-norm" and actor.get("loss_scale_factor") is None:
        return f"{mode} divides by the micro-batch's width unless loss_scale_factor is set"
    if mode not in ("token-mean", "token-sum", "seq-mean-token-sum-norm", *SEQUENCE_MEANS):
        return f"loss_agg_mode {mode} is unknown"
    return _policy_loss(actor)


def of_loss_function(loss: Any) -> str | None:
    name = getattr(getattr(loss, "func", loss), "__qualname__", repr(loss))
    return on_engines(loss.keywords["config"]) if name == "ppo_loss" else f"the loss {name} is unknown"


def on_legacy_workers(actor: Any, fsdp: bool) -> str | None:
    """These reduce each micro-batch alone. Only FSDP then weights it by its rows."""
    mode = actor.loss_agg_mode
    if mode not in SEQUENCE_MEANS and (mode != "seq-mean-token-sum-norm" or actor.use_dynamic_bsz):
        return f"the legacy workers take {mode} over each micro-batch"
    if actor.use_dynamic_bsz and not fsdp:
        return "the legacy Megatron workers give micro-batches of any size the same weight"
    return _policy_loss(actor)


def of_legacy_batch(batch: Any) -> str | None:
    """Such a row gives the others in its micro-batch more weight."""
    mask = batch.get("response_mask", None)
    return None if mask is None or mask.any(-1).all() else f"{MASKED_ROWS}, and a batch had some"
