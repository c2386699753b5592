"""Let verl find the KL estimators whose names end in `+`, such as `k3+`.

Why: verl 0.6 and 0.7 describe them, as the named estimator's value with the gradient of `k2`. But they look up that
value with the `+` still on, so the first step raises NotImplementedError (verl PR 6058).
Remove when: the oldest supported verl is 0.8.
"""

from rlpatch.core import Call, Site
from rlpatch.patches.backports.state import Backports

DONE = "found a KL estimator whose name ends in +"
ESTIMATE: Site[None] = Site("verl.trainer.ppo.core_algos:kl_penalty_forward", ">=0.6", "kl_penalty")


def estimate_without_suffix(estimate: Call[None, Backports]) -> object:
    """Ask again without the `+` if verl does not know the name. This runs even once the patch has failed."""
    name = estimate.argument("kl_penalty")
    try:
        return estimate.proceed()
    except NotImplementedError:
        if not str(name).endswith("+"):
            raise
    estimate.state.done.add(DONE)
    estimate.replace("kl_penalty", name.removesuffix("+"))
    return estimate.proceed()


WRAPS = ESTIMATE.to(estimate_without_suffix)
