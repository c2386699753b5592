"""The rules on resuming beside stock verl: they warn exactly where a resumed job departs from an unbroken one."""

import re

import pytest

from rlpatch.tools.rehearsal.ranks import RankFailedError
from tests.harness.layout import Layout
from tests.integration.workers.checks import BF16
from tests.integration.workers.launching import arguments_of
from tests.integration.workers.test_launch_rules import ACTOR, findings_of, only, rules_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workers")]
OVERRIDES = f"{ACTOR}.optim.override_optimizer_config"
CPU_ADAM = f"{OVERRIDES}.optimizer_cpu_offload=true {OVERRIDES}.optimizer_offload_fraction=1.0"
PRECISION_AWARE = f"{OVERRIDES}.use_precision_aware_optimizer=true"
RESHARDABLE = f"{ACTOR}.megatron.dist_ckpt_optim_fully_reshardable"
WEIGHTS_ONLY = f"{ACTOR}.checkpoint.save_contents=[model,extra] {ACTOR}.checkpoint.load_contents=[model,extra]"
STEPS = 4


def layout_of(overrides):
    return Layout(overrides=(*BF16, "++trainer.save_freq=4", "++trainer.resume_mode=auto", *overrides.split()))


@pytest.fixture
def resume(train, tmp_path):
    """Return a function that gives a resumed job's errors in the weights, on loading and after one more step.

    Each is a share of what the job had learned before it saved.
    """
    import torch

    from tests.harness.rollouts import make_rollouts

    def weights(trainer):
        return torch.cat([weight.flatten().float() for _, weight in sorted(trainer.sync_weights().items())])

    def one_more_step(trainer):
        before = weights(trainer)
        trainer.step(make_rollouts(STEPS))
        return before, weights(trainer)

    def unbroken(trainer, _):
        base = weights(trainer)
        for step in range(STEPS):
            trainer.step(make_rollouts(step))
        trainer.save(tmp_path / "saved")
        return base, *one_more_step(trainer)

    def resumed(trainer, _):
        trainer.load(tmp_path / "saved")
        return one_more_step(trainer)

    def resume(layout):
        (base, *wanted), got = (train(layout, steps=0, after=job).ranks[0].extra for job in (unbroken, resumed))
        learned = (wanted[0] - base).norm()
        return [float((actual - right).norm() / learned) for actual, right in zip(got, wanted, strict=True)]

    return resume


@pytest.mark.parametrize("overrides", only("verl", "", WEIGHTS_ONLY, f"{WEIGHTS_ONLY} {PRECISION_AWARE}", since=(0, 7)))
def test_weights_alone_draw_a_warning_exactly_where_the_next_update_undoes_them(resume, overrides):
    on_loading, after_a_step = resume(layout_of(overrides))
    assert on_loading == 0
    assert ("weights-only-resume" in rules_of(layout_of(overrides), "warning")) == (after_a_step > 0.7)


FORMATS = (f"{PRECISION_AWARE} {RESHARDABLE}=false", f"{PRECISION_AWARE} {RESHARDABLE}=true", f"{RESHARDABLE}=true")


@pytest.mark.parametrize("overrides", only("verl", *FORMATS, since=(0, 7)))
def test_the_cpu_optimizer_resumes_departs_or_crashes_as_its_finding_says(resume, overrides, tmp_path):
    layout = layout_of(f"{CPU_ADAM} {overrides}")
    findings = findings_of(*arguments_of(layout, tmp_path), "warning")
    said = " ".join(finding.message for finding in findings if finding.rule == "cpu-optimizer-resume")
    if crash := re.search(r"\w+Error", said):
        with pytest.raises(RankFailedError, match=crash[0]):
            resume(layout)
    else:
        on_loading, after_a_step = resume(layout)
        assert (on_loading > 0.9, after_a_step > 0.01) == ("first rollout" in said, "step count" in said)
