"""A phase that gets slower with every step, at equal tokens. A sudden, lasting change is a `slowdown` instead."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.detectors import slowdown
from rlpatch.tools.diagnose.finding import COLLECTIONS, Doubt, Finding, duration, turn_on
from rlpatch.tools.diagnose.fitting import FEWEST_STEPS, Trend, line, trend
from rlpatch.tools.diagnose.table import Column, Steps, median

LEAST_RISE, LEAST_SIGMAS = 0.05, 2.7  # for the backward pass, or whatever holds it
OTHER_RISE, OTHER_SIGMAS, OTHER_SHARE = 0.08, 4.0, 0.03  # for any other phase, and what it must add to a step
RULED_OUT = math.log(1.10)  # a healthy run is shown to creep less than this
DRIFT_RISE, DRIFT_SIGMAS = 0.25, 4.0  # of backward against forward, where the machine's own speed wanders
WANDERING, BEYOND_DOUBT = 0.08, 6.0  # the error of the forward trend, and sigmas that outweigh it
TEXT_RISE = 0.20  # a rollout or a reward can drift this far with the longest responses alone
FLAT = 0.03
HOOKS = "autograd hooks leaked by weight syncs"


@dataclass(frozen=True, eq=False)
class PhaseTrend:
    """A phase's times, and the trend that was fitted to them."""

    phase: str
    seconds: Column
    trend: Trend


def detect(steps: Steps) -> Iterator[Finding | Doubt]:
    """Yield a creep or a slowdown if there is one, and a doubt if the data cannot rule out a 10% creep."""
    series = {"step": steps.busy} | {name: steps.finest_phases[name] for name in _worth_testing(steps)}
    trends = {
        name: PhaseTrend(name, seconds, fit) for name, seconds in series.items() if (fit := trend(steps, seconds))
    }
    main = next((trends[name] for name in (*phases.TRAINING, "step") if name in trends), None)
    if main is None:
        yield Doubt("creep", f"a trend needs {FEWEST_STEPS} timed steps after warm-up")
        return
    forward = next((trends[name] for name in phases.FORWARD if name in trends), None)
    creeping = [main] if _main_creeps(steps, main, forward) else []
    others = (rise for rise in trends.values() if rise is not main and _other_creeps(steps, rise))
    creeping += sorted(others, key=lambda rise: -np.median(rise.trend.adjusted) * rise.trend.rise)
    creeping = [rise for rise in creeping if not _may_be_the_machine(steps, rise, forward)]
    if steadied := _without_drift(steps, main, trends):
        finding: Finding | None = _finding(steps, [steadied], None, against=phases.SAME_BATCHES[main.phase])
    else:
        finding = _finding(steps, creeping, forward) if creeping else slowdown.find(steps, main.phase, main.trend)
    if steps.load is None and not steps.fixed_work:
        yield Doubt("creep", "no token counts or lengths were logged, and they can hide a creep or pass for one")
        if finding:
            message = f"{finding.message} No lengths were logged, so longer responses may be the reason."
            fix = "Include `perf/total_num_tokens` or `response_length/mean`, or record the run with rlpatch."
            yield replace(finding, fault=False, message=message, fix=fix, cause=None)
        return
    if finding:
        yield finding
    if not (finding and finding.fault) and not _ruled_out(steps, main):
        change = f"{main.trend.rise:+.0%}, give or take {2 * main.trend.error:.0%}"
        yield Doubt("creep", f"at equal tokens {main.phase} changes by {change}, which does not rule out a 10% creep")


def _worth_testing(steps: Steps) -> Iterator[str]:
    """Yield the phases that are large enough to matter, and whose time is not driven by changing lengths."""
    lengths = None if steps.load is None else steps.load[steps.steady]
    fifth = max(int(steps.steady.sum()) // 5, 1)
    lengths_move = lengths is not None and not 0.95 < median(lengths[-fifth:]) / median(lengths[:fifth]) < 1.05
    for name, seconds in steps.finest_phases.items():
        if name in phases.PAUSES or (lengths_move and name in phases.FOLLOW_THE_TEXT):
            continue
        if name in phases.TRAINING or name in phases.FORWARD or np.any(seconds > OTHER_SHARE * steps.typical_s):
            yield name


def _main_creeps(steps: Steps, main: PhaseTrend, forward: PhaseTrend | None) -> bool:
    """Return whether the training phase rises, at equal tokens or relative to the forward pass."""
    if main.trend.rise >= LEAST_RISE and main.trend.sigmas >= LEAST_SIGMAS:
        return True
    if forward is None or steps.load is None or main.trend.rise < (FLAT if main.trend.sigmas >= 1 else LEAST_RISE):
        return False
    # Tokens that rise with age blur that fit. The forward pass sees the same tokens, so it is a second yardstick.
    against_forward = trend(steps, main.seconds / forward.seconds * steps.load, per_token=True)
    return against_forward is not None and against_forward.rise >= LEAST_RISE and against_forward.sigmas >= LEAST_SIGMAS


def _may_be_the_machine(steps: Steps, rise: PhaseTrend, forward: PhaseTrend | None) -> bool:
    """Return whether a rise may be only the drift of a shared host, on which all phases wander together."""
    if forward is None or forward.trend.error < WANDERING or rise.trend.sigmas >= BEYOND_DOUBT:
        return False
    per_token = trend(steps, forward.seconds, per_token=True)  # tokens that rise with age widen the other error too
    wanders = per_token is not None and per_token.error >= WANDERING
    return wanders and rise.trend.rise < forward.trend.rise + 2 * forward.trend.error


def _without_drift(steps: Steps, main: PhaseTrend, trends: dict[str, PhaseTrend]) -> PhaseTrend | None:
    """Return the backward pass's trend relative to the forward pass, if a drifting machine hid a clear creep.

    Both passes run at the same moments, so the forward pass measures the machine's speed.
    """
    forward = trends.get(phases.SAME_BATCHES.get(main.phase, ""))
    if forward is None or (abs(forward.trend.rise) < DRIFT_RISE / 2 and forward.trend.error < FLAT):
        return None
    speed = np.full(len(steps), np.nan)
    speed[forward.trend.rows] = np.median(forward.trend.adjusted) / forward.trend.adjusted
    fit = trend(steps, main.seconds * speed)
    clear = fit is not None and fit.rise >= DRIFT_RISE and fit.sigmas >= DRIFT_SIGMAS
    # A forward pass that gets quicker by itself, as after a compilation, is no creep.
    if fit is None or not clear or (main.trend.rise < FLAT and main.trend.error < FLAT):
        return None
    return PhaseTrend(main.phase, main.seconds * speed, fit)


def _other_creeps(steps: Steps, rise: PhaseTrend) -> bool:
    if rise.phase == "step" and any(name in steps.phases for name in phases.FOLLOW_THE_TEXT):
        return False
    added = float(np.median(rise.trend.adjusted)) * rise.trend.rise
    return (
        rise.trend.rise >= OTHER_RISE and rise.trend.sigmas >= OTHER_SIGMAS and added >= OTHER_SHARE * steps.typical_s
    )


def _ruled_out(steps: Steps, main: PhaseTrend) -> bool:
    """Return whether the data exclude a creep of 10%, by two standard errors."""
    if main.trend.rise + 2 * main.trend.error < RULED_OUT:
        return True
    per_token = trend(steps, main.seconds, per_token=True)  # a creep would hardly cancel fixed costs exactly
    return per_token is not None and abs(per_token.rise) + 2 * per_token.error < RULED_OUT


def _finding(
    steps: Steps, creeping: list[PhaseTrend], forward: PhaseTrend | None, against: str | None = None
) -> Finding:
    """Describe the first phase that creeps. `against` names the forward pass, if the trend is relative to it."""
    rise = next((other for other in creeping if other.phase != "step"), creeping[0])
    if jump := slowdown.find(steps, rise.phase, rise.trend, known_to_rise=True):
        return jump
    fit, age = rise.trend, steps.age[rise.trend.rows]
    start, slope = line(age, np.minimum(fit.adjusted, 2 * np.median(fit.adjusted) * math.exp(min(fit.rise, 20))))
    growth = fit.growth if start <= 0 or fit.growth < 0.3 else slope * float(np.ptp(age)) / start
    if fit.growth < 0.3:  # there the robust fit is as good as straight
        slope = float(np.median(fit.adjusted)) * fit.rise / float(np.ptp(age))
    equal = " at equal tokens" if steps.load is not None else ""
    message = f"{rise.phase} grows by {duration(slope)} a step{equal}: {growth:+.1%} over {np.ptp(age) + 1:,} steps."
    forward_too = forward is not None and forward.trend.rise > max(FLAT, fit.rise / 2) and forward.trend.sigmas > 2
    if against:
        message += f" That is relative to {against}, which wanders with the machine's speed and does not keep up."
    elif forward is None:
        message += " No forward pass was timed to compare it with."
    elif forward is not rise:
        if forward_too:
            verb = "creeps too"
        elif forward.trend.rise > FLAT:
            verb = "does not keep up"
        else:
            verb = "is flat"
        message += f" The forward pass {verb} ({forward.phase}, {forward.trend.growth:+.1%})."
    if also := [other.phase for other in creeping if other not in (rise, forward) and other.phase != "step"]:
        message += f" It also shows in {', '.join(also[:4])}."
    cause, fix = _cause(steps, rise, slope, forward_is_flat=bool(against or (forward and not forward_too)))
    if cause == HOOKS and steps.leak_warning:
        message += " The log has torch's warning that a collective has no autograd kernel."
    evidence = {"growth": growth, "seconds_per_step": slope, "sigmas": fit.sigmas, "steps": len(fit.rows)}
    if forward:
        evidence["forward_growth"] = forward.trend.growth
    lost = slope * float((age - age.min()).sum()) * steps.stride
    fault = growth >= TEXT_RISE or any(other.phase not in phases.FOLLOW_THE_TEXT for other in creeping)
    return Finding("creep", fault, rise.phase, message, fix, evidence, lost_s=lost, cause=cause)


def _cause(steps: Steps, rise: PhaseTrend, slope: float, *, forward_is_flat: bool) -> tuple[str | None, str]:
    """Return the creep's likely cause, if one is known, and the fix."""
    if "gc" in steps.figures:
        rows = rise.trend.rows
        if line(steps.age[rows], np.nan_to_num(steps.figures["gc"][rows]))[1] > slope / 2:
            return COLLECTIONS, turn_on(steps, "gc", "Something keeps adding to the Python heap: look for that.")
    if rise.phase in phases.FOLLOW_THE_TEXT:
        return None, "Compare it with `response_length/max`. If that is steady, look at the engine or the reward code."
    may_be_backward = rise.phase in (*phases.TRAINING, "grad_norm", "step")
    syncs_weights = not steps.fixed_work or steps.leak_warning
    if may_be_backward and syncs_weights and (forward_is_flat or steps.leak_warning):
        otherwise = "So look for other hooks that are registered on parameters again and again. A restart clears them."
        fix = turn_on(steps, "autograd_leak", otherwise)
        if not steps.patches and not steps.leak_warning:
            fix += " The leak is in Megatron's weight export: on FSDP, look for work that follows something but tokens."
        return None if steps.patched("autograd_leak") else HOOKS, fix
    return None, (
        "Check for throttling with `nvidia-smi -q -d PERFORMANCE`. The `gc` and `allocator` patches cover a growing "
        "heap and fragmented memory, and `autograd_leak` a growing backward pass."
    )
