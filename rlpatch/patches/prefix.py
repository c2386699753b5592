"""Compute once the tokens that rows have in common at their start.

Why: a prompt is run once for each of its responses, and the turns of a conversation repeat one another.
Remove when: the trainers share prefixes on Megatron (verl#6401).
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rlpatch import regrouping, seams
from rlpatch.core import (
    Act,
    Call,
    Cause,
    Decision,
    LivePatch,
    NotNeeded,
    Option,
    Options,
    Outcome,
    Patch,
    StandDown,
    State,
)
from rlpatch.core.hook import running
from rlpatch.core.messages import warn_once_for_job
from rlpatch.job import Job
from rlpatch.planning import steps
from rlpatch.seams import Format, MicroBatches, Packing, Sharer
from rlpatch.telemetry import recorder

TOLERANCE = {False: 1e-3, True: 0.15}  # by whether the model is in 16 bits: a row's mean change of log-prob
ON_ANOTHER_RANK = StandDown("another rank's part of the model cannot share its tokens", cause=Cause.UNKNOWN_CODE)


class MismatchError(Exception):
    pass


@dataclass(frozen=True)
class Model:
    """What all ranks have agreed about one of the models in this process."""

    obstacle: StandDown | None
    shared_memory: float
    gap: float | None = None  # in the check on first use


@dataclass
class Sharing:
    models: dict[Hashable, Model] = field(default_factory=dict)
    rules: Packing | None = None  # of the pass that is under way, if it shares
    trims_head: bool = False  # in that pass
    met_a_hook: bool = False
    standing_down: Decision | None = None
    tokens: int = 0
    computed: int = 0


def decide(job: Job, _: Options) -> Decision:
    if not job.regroups:
        return NotNeeded("it is for Megatron, without dynamic context parallelism")
    if not job.packs_rows:
        return StandDown("rows keep their padding", f"{job.packing_key}=True", cause=Cause.SETTINGS)
    obstacle = job.why_prefixes_differ
    acts = Act("it computes once the tokens that rows share")
    return replace(obstacle or acts, doubt=job.router_doubt)


@contextlib.contextmanager
def model_pass(call: Call[Packing, Sharing]) -> Iterator[None]:
    state, rules = call.state, call.facts
    decision = rules.job.ask(decide, call.live.options)
    known = _agree_on_model(call) if isinstance(decision, Act) else None
    if known is None or known.obstacle or rules.model is None:
        if rules.training or not state.tokens:
            state.standing_down = (known and known.obstacle) or decision
        yield
        return
    # A hook must get every token's logits. It may be on one rank alone, and may come and go.
    (none_watches,) = call.vote(not rules.model.logits_are_watched)
    state.met_a_hook |= not none_watches
    trims_head = bool(none_watches and rules.job.reads_only_responses)
    # Micro-batches may grow by what is saved only once that is proven, and if logits are made for scored tokens alone.
    counts_on_it = known.gap is not None and rules.model.context_ranks == 1 and _scorer() and trims_head
    moves = not rules.job.why_weights_fall_short
    memory = known.shared_memory if counts_on_it else 1.0
    wish = regrouping.Wish(regroups=True, recounts=True, shares=True, shared_memory=memory)
    outer = state.rules, state.trims_head
    state.rules, state.trims_head = rules, trims_head
    try:
        with regrouping.wishing("prefix", rules, wish if moves else regrouping.Wish()):
            yield
    finally:
        state.rules, state.trims_head = outer


def _agree_on_model(call: Call[Packing, Sharing]) -> Model | None:
    model, known = call.facts.model, call.state.models
    if model and model.key not in known:
        obstacle = model.obstacle
        all_can, minus_percent = call.vote(not obstacle, 0 if obstacle else -round(100 * model.shared_memory))
        why_not = StandDown(obstacle, cause=Cause.UNKNOWN_CODE) if obstacle else None if all_can else ON_ANOTHER_RANK
        known[model.key] = Model(why_not, -minus_percent / 100)
        if why_not:
            warn_once_for_job("prefix", f"prefix stands down: {why_not.reason}")
    return known[model.key] if model else None


def _scorer() -> Any:
    logits = running.get("logits")
    return logits.state if logits and logits.why_off is None and logits.state.deferred else None


def share(call: Call[MicroBatches, Sharing]) -> object:
    state, rules = call.state, call.state.rules
    if not (rules and rules.model and rules.format):
        return call.proceed()
    form, known = rules.format, state.models[rules.model.key]
    sharer = rules.model.sharer(rules.padding, _scorer(), known.shared_memory)

    def expected(micro_batch: Any) -> tuple[list[Any], list[int]]:
        scored = [row.scored for row in form.outline(micro_batch)] if state.trims_head else []
        return form.tokens(micro_batch), scored

    with sharer.attached():
        if known.gap is None:
            gap = _check(call, form, sharer, expected)
            all_agree, all_fit = call.vote(gap <= TOLERANCE[rules.model.is_16_bit], not sharer.misfits)
            if not (all_agree and all_fit):
                how = "changed the log-probs" if all_fit else "found the rows laid out in a way that it does not know"
                raise MismatchError(f"its check on first use {how} (by {gap:.2g} on this rank)")
            state.models[rules.model.key], sharer.tokens, sharer.computed = replace(known, gap=gap), 0, 0
        foreseen = {id(each): expected(each) for each in call.facts.stock}
        with call.commit():
            result = call.answer(call.facts.run_telling(lambda each: sharer.expect(*foreseen[id(each)])))
    chunks = call.facts.pipeline.chunks
    state.tokens, state.computed = state.tokens + sharer.tokens, state.computed + sharer.computed
    shared = (sharer.tokens - sharer.computed) // chunks * rules.model.context_ranks
    recorder.current().timeline.count("shared_tokens" if rules.training else "log_prob_shared_tokens", shared)
    if request := regrouping.current():
        request.shared_tokens = shared
    return result


def _check(
    call: Call[MicroBatches, Sharing],
    form: Format,
    sharer: Sharer,
    expected: Callable[[Any], tuple[list[Any], list[int]]],
) -> float:
    """The largest mean change in a row's log-probs, on a small micro-batch in which a row comes twice."""
    stock = call.facts.stock
    lengths = [[row.length for row in form.outline(each)] for each in stock]
    rows = sorted((length, at, row) for at, own in enumerate(lengths) for row, length in enumerate(own))
    shortest = [each for each in rows if each[0] > 1][:2] or rows[:1]
    chosen = [
        shortest[0],
        *shortest[1:] * (shortest[0][0] * 2 + shortest[-1][0] <= max(map(sum, lengths))),
        shortest[0],
    ]
    micro_batch = form.join(
        [form.split(stock[at], len(stock))[row] for _, at, row in chosen], len(stock), True, stock[0]
    )
    shared = expected(micro_batch)

    def log_probs(rows: list[Any] | None, scored: list[int]) -> list[Any]:
        """Only the last pipeline stage gets any."""
        found: list[Any] = []

        def loss_then_keep(loss: Callable[..., Any], output: Any) -> Any:
            result = loss(output)
            found.extend(form.log_probs(output, result[-1], micro_batch))
            return result

        call.facts.probe(
            micro_batch, lambda _: sharer.expect(rows, scored), lambda _, loss: partial(loss_then_keep, loss)
        )
        return found

    with call.exchange():
        pairs = list(zip(log_probs(None, []), log_probs(*shared), strict=True))
    # A model that has diverged gives NaN both ways.
    changes = [(one.float().nan_to_num() - other.nan_to_num()).abs().mean() for one, other in pairs if len(one)]
    return float(max(changes, default=0.0))


def keep_prompts_together(call: Call[seams.Deal | None, Sharing]) -> object:
    dealing = call.facts if call.live.options["regroup"] else None
    if not (dealing and dealing.training):
        return call.proceed()
    batch = dealing.batch()
    return call.answer(batch.reorder(steps.by_prompt(batch.prompts(), batch.steps))) if batch.prompts else call.result


def describe(live: LivePatch[Sharing], applied: Outcome) -> Outcome:
    state = live.state
    if state.standing_down:
        rest = "; log-prob passes share their prefixes" if state.tokens else ""
        return replace(state.standing_down.outcome(applied.calls), reason=state.standing_down.reason + rest)
    if state.tokens:
        shared = f"{1 - state.computed / state.tokens:.1%} of the tokens were not computed again"
        head = "; the head ran on all, since a hook reads the logits" if state.met_a_hook else ""
        return replace(applied, reason=shared + head)
    return replace(applied, state=State.PENDING, reason="no batch has gone through a model in this process")


PATCH = Patch(
    "prefix",
    "Tokens that rows share are computed once",
    options={"regroup": Option(False, "keep each prompt's rows in one mini-batch, which changes the optimizer steps")},
    wraps=seams.SHARE.to(share)
    | seams.REGROUP.to(regrouping.regroup)
    | seams.MEND_ROWS.to(regrouping.mend_rows)
    | seams.DEAL.to(keep_prompts_together),
    around=seams.PACKED_PASS.to(model_pass),
    decide=decide,
    state=Sharing,
    describe=describe,
    together=True,
)
