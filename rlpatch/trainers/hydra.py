"""Hydra, which starts verl's entry points and writes their config and log to disk."""

from rlpatch import seams
from rlpatch.core import Site, Upstream, UpstreamCall


def _is_a_trainers_config(call: UpstreamCall) -> bool:
    return "trainer" in call.argument("config")


HYDRA = Upstream(
    "hydra-core",
    "hydra",
    seams.RUN_ENTRY_POINT.at(Site("hydra.core.utils:run_job", "", "config", _is_a_trainers_config)),
)
