"""Decide from a few trials whether the patches have changed a pass, and which one has."""

from dataclasses import dataclass, field, replace

from rlpatch.batching import state
from rlpatch.patches.verify.judging import MOST_NOISE, Difference
from rlpatch.patches.verify.trials import SUSPECTS, Trial, Trials
from rlpatch.patches.verify.verdict import Verdict

NOISE_TRIALS = 3  # before a difference is believed
NO_GRADIENT = "stock's gradient on this batch was zero, or not finite"
MIGHT_NOT_FIT = "stock's micro-batches might not fit the device"


@dataclass
class Comparison:
    """The trials of one pass, and the verdict that they lead to."""

    trials: Trials
    stock: Trial | None = None
    _noises: list[Difference] = field(default_factory=list)
    _kept: set[str] = field(default_factory=set)  # patches that stay on in stock's trial, so that it fits

    def run(self) -> Verdict:
        """Run the trials. Only a difference takes more than three."""
        trials = self.trials
        patched = trials.run()
        if (kept := trials.needed_to_fit()) is None:
            return Verdict("not_run", MIGHT_NOT_FIT)
        self._kept, suspects = kept, [name for name in SUSPECTS if name not in kept]
        perturbed, self.stock = trials.run(suspects, perturbation=1), trials.run(suspects)
        if trials.difference(self.stock.sketch, self.stock.sketch) is None:
            return Verdict("not_run", NO_GRADIENT)
        difference, self._noises = self._from_stock(patched.sketch), [self._from_stock(perturbed.sketch)]
        while not difference.is_within(self._noises) and len(self._noises) < NOISE_TRIALS:
            self._noises.append(self._from_stock(trials.run(suspects, perturbation=len(self._noises) + 1).sketch))
        verdict = self._verdict(difference)
        if verdict.verdict != "differs":
            return verdict
        active = [name for name in suspects if state.running_patch(name)]
        culprits = (name for name in active if self._from_stock(trials.run([name]).sketch).is_within(self._noises))
        culprit = next(culprits, None)
        return replace(verdict, patches=(culprit,) if culprit else tuple(active))

    def of_real_pass(self) -> Verdict | None:
        """Return a verdict if the gradients that the real pass has left are not stock's.

        In the trials `overlap` only counted gradients, and `recompute` only measured. So they alone can differ now.
        """
        verdict = self._verdict(self._from_stock(self.trials.sketch([])))
        suspects = tuple(name for name in ("overlap", "recompute") if state.running_patch(name))
        return replace(verdict, patches=suspects) if verdict.verdict == "differs" else None

    def _from_stock(self, sketch: list[float]) -> Difference:
        assert self.stock
        difference = self.trials.difference(self.stock.sketch, sketch)
        assert difference
        return difference

    def _verdict(self, difference: Difference) -> Verdict:
        assert self.stock
        noise = max(from_rounding.gap for from_rounding in self._noises)
        compared = "gradients" if self.trials.training else "log-probs"
        reason = f"the {compared} are {difference.gap:.1e} apart, where rounding alone gives {noise:.1e}"
        if not difference.is_within(self._noises):
            verdict = "differs"
        elif noise > MOST_NOISE:
            verdict, reason = "cannot_tell", f"{reason}, which would hide a fault"
        else:
            verdict = "equal"
        if self._kept:
            reason += "; logits stayed on both ways, or stock might not have fitted"
        return Verdict(
            verdict, reason, min(difference.gap, 1e30), min(noise, 1e30), self.trials.slowest(self.stock.seconds)
        )
