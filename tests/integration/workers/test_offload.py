"""The trainer's own offloading, on the rehearsed device."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.harness.layout import Layout
from tests.integration.workers.checks import OLDEST, for_actor_and_ref
from tests.support import claimed, slow_unless_newest

pytestmark = [claimed("Offload"), pytest.mark.skipif(OLDEST, reason="0.5.0 offloads in its rollout's sharding manager")]
FSDP = [
    pytest.param(
        for_actor_and_ref(f"strategy={kind}"), marks=[claimed("FSDP and FSDP2 workers"), pytest.mark.slow], id=kind
    )
    for kind in ("fsdp", "fsdp2")
]


@slow_unless_newest
@pytest.mark.parametrize("backend", [pytest.param((), id="megatron"), *FSDP])
def test_it_empties_the_device_between_steps_and_changes_no_gradient(train, backend):
    at_steps = []

    def watch():
        register_optimizer_step_post_hook(lambda *_: at_steps.append(torch.cuda.memory_allocated()))

    def held(trainer, _):
        getattr(getattr(trainer.worker, "rollout", None), "weights", {}).clear()  # the exports are the engine's
        getattr(getattr(trainer.worker, "_weight_transfer_sender", None), "weights", {}).clear()
        return at_steps[-1], torch.cuda.memory_allocated()

    resident, offloaded = (
        train(
            Layout(dp=2 if backend else 1, offload=offload, overrides=tuple(backend)),
            device=1 << 40,
            before=watch,
            after=held,
        ).ranks[0]
        for offload in (False, True)
    )
    weights = resident.gradients[0].nbytes
    torch.testing.assert_close(offloaded.gradients, resident.gradients, rtol=0, atol=0)
    assert offloaded.extra[0] >= 4 * weights  # with their gradients and Adam's two moments
    assert resident.extra[1] - offloaded.extra[1] >= (0.99 if backend else 3.9) * weights
