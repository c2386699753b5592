"""Take from a run's table the usual step that a forecast starts from."""

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.table import Column, Steps
from rlpatch.tools.diagnose.zero_advantage import zero_advantage_shares
from rlpatch.tools.forecast.inputs import Logged

USUAL_PROMPT, USUAL_RESPONSE, USUAL_SPREAD = 100.0, 1000.0, 0.6  # assumed where a log has no lengths
LONG_PROMPT = 1.2  # assumed: the prompt of the longest sample, over the mean one
WAITING = 0.05  # of an asynchronous trainer's step


def is_patched(steps: Steps) -> bool:
    """Return whether any patch but `timing` was on in the run."""
    states = (outcome.state.value for name, outcome in steps.patches.items() if name != "timing")
    return any(state != "disabled" for state in states) or "patched" in steps.signed


def usual_step(steps: Steps, samples_per_prompt: int | None, *, has_reference: bool) -> Logged | None:
    """Return the means over the steps after warm-up, or None if the log does not time a GRPO trainer's update."""
    rows = steps.steady if steps.steady.any() else np.isfinite(steps.busy)

    def mean(column: Column | None) -> float:
        known = np.zeros(0) if column is None else column[rows & np.isfinite(column)]
        return float(known.mean()) if len(known) else 0.0

    def seconds(names: tuple[str, ...]) -> float:
        return sum(mean(steps.phases.get(name)) for name in names)

    update_s = seconds(phases.POLICY_UPDATE) or seconds(("train_critic_and_policy",))
    if not update_s:
        return None
    old_s, reference_s = seconds(phases.LOG_PROBS[:2]), seconds(phases.LOG_PROBS[2:])
    if has_reference and "fwd_logprobs_values_reward" in steps.phases:  # SkyRL times both passes as one
        old_s = reference_s = old_s / 2
    generation_s = seconds(phases.ROLLOUT)

    assumptions = []
    response, longest, shortest = (
        mean(steps.figures.get(name)) for name in ("response_length", "longest_response", "shortest_response")
    )
    prompt = mean(steps.figures.get("prompt_length"))
    if not prompt and longest:  # SkyRL logs only its longest sample
        prompt = max(mean(steps.figures.get("longest_sample")) - longest, 0) / LONG_PROMPT
    for name, logged, usual in (("prompt", prompt, USUAL_PROMPT), ("response", response, USUAL_RESPONSE)):
        if logged < 1:
            assumptions.append(f"a {name} has {usual:,.0f} tokens, since the log does not say")
    prompt, response = (prompt if prompt >= 1 else USUAL_PROMPT), (response if response >= 1 else USUAL_RESPONSE)
    shares = zero_advantage_shares(steps, samples_per_prompt)
    least, likely, most = map(mean, shares or (None,) * 3)
    step_s = max(mean(steps.busy), generation_s + old_s + reference_s + update_s)
    is_async = steps.is_async or bool(steps.phases.keys() & phases.WAITS)
    return Logged(
        step_s=step_s,
        generation_s=0.0 if is_async else generation_s,
        old_log_probs_s=old_s,
        reference_s=reference_s,
        update_s=update_s,
        prompt=prompt,
        response=response,
        longest_response=max(longest, response) if longest else 4 * response,
        at_length_limit=mean(steps.figures.get("at_length_limit")),
        length_spread=min((longest - shortest) / 4 / response, USUAL_SPREAD) if longest > shortest else USUAL_SPREAD,
        zero_advantage=(least, likely, most),
        is_patched=is_patched(steps),
        waits_for_samples=is_async and generation_s > WAITING * step_s,
        assumptions=tuple(assumptions),
    )
