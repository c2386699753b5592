"""Have vLLM draft tokens from each sample's own text, and check several in one decode step.

Why: reasoning repeats itself, so a sample needs fewer sequential steps. vLLM's rejection sampler keeps the policy's
distribution and reports its log-probs. Each step costs more, so this is off until `rlpatch tune` shows that it pays.
Remove when: the trainers offer drafts from text themselves.
"""

from dataclasses import dataclass, replace

from packaging.version import Version

from rlpatch import seams
from rlpatch.config.engine import Engine
from rlpatch.config.lookup import version_of
from rlpatch.core import (
    Act,
    Call,
    CannotTell,
    Cause,
    Decision,
    Incompatible,
    LivePatch,
    NotNeeded,
    Option,
    Options,
    Outcome,
    Patch,
    State,
)
from rlpatch.core.messages import warn_once
from rlpatch.job import Job

OLDEST_VLLM = Version("0.24")
SHORTEST_MATCH, LONGEST_MATCH = 2, 8  # tokens


@dataclass
class Drafting:
    """What was decided, in the process that saw the job's config."""

    decision: Decision | None = None


def decide(job: Job, options: Options) -> Decision:
    """Return whether drafts would leave the job's samples and their log-probs as they are."""
    engine = job.engine
    if engine is None or engine.name != "vllm":
        reason = "it is for vLLM. SGLang checks drafts greedily where it lacks a kernel, which changes the samples"
        return Incompatible(reason, cause=Cause.SETTINGS)
    if job.get(engine.drafts_key) or job.get(f"{engine.drafts_key}.method") or job.has_own_drafts:
        return NotNeeded("the job has speculative decoding of its own")
    if blocker := job.drafts_blocker:
        return Incompatible(blocker)
    if not job.model.config:
        return CannotTell("the model's config.json is not on this node, and drafts would harm some models")
    if job.model.has_recurrent_layers:
        return Incompatible("vLLM corrupts the state of recurrent layers after a draft (vllm-project/vllm#39273)")
    if (version := version_of("vllm", job.pins)) is None:
        return CannotTell("that depends on vLLM's release, which is not known")
    if version.release < OLDEST_VLLM.release:
        return Incompatible(f"its samples and log-probs were checked from vLLM {OLDEST_VLLM} on", cause=Cause.SETTINGS)
    return Act(f"vLLM drafts up to {options['tokens']} tokens from each sample's own text")


def settings_for(engine: Engine, options: Options) -> dict[str, object]:
    """Return the keys and values that turn drafts on.

    They go straight to vLLM. SkyRL's own key admits only MTP, and would sync weights to a drafter that has none.
    """
    settings = {"method": "ngram", "num_speculative_tokens": options["tokens"]}
    settings |= {"prompt_lookup_min": SHORTEST_MATCH, "prompt_lookup_max": LONGEST_MATCH}
    return {f"{engine.drafts_key}.{name}": value for name, value in settings.items()}


def configure(call: Call[seams.Setup | None, Drafting]) -> None:
    """Turn drafts on in the job's config, or warn that they stay off."""
    if call.facts is None or isinstance(call.state.decision, Act):
        return
    job = call.facts.job
    call.state.decision = decision = job.ask(decide, call.live.options)
    if isinstance(decision, Act) and job.engine:
        call.facts.set_values(settings_for(job.engine, call.live.options))
    elif not isinstance(decision, NotNeeded):
        warn_once("drafts", f"drafts stays off: {decision.reason}")


def describe(live: LivePatch[Drafting], applied: Outcome) -> Outcome:
    """Report the decision."""
    if live.state.decision is None:
        return replace(applied, state=State.PENDING, reason="it acts where the job's config is read")
    return live.state.decision.outcome(applied.calls)


PATCH = Patch(
    "drafts",
    "vLLM drafts tokens from each sample's own text, with the same distribution",
    options={"tokens": Option(3, "the most tokens that are drafted for a sample in one step", minimum=1, maximum=16)},
    around=seams.CONFIGURE.to(configure),
    decide=decide,
    state=Drafting,
    describe=describe,
    is_on_by_default=False,
)
