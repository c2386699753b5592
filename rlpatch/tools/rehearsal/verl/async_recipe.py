"""Run verl 0.6's fully asynchronous recipe, which has its own vLLM server and its own way of loading weights."""

import sys
from collections.abc import Mapping
from typing import Any

import ray
import torch

from rlpatch.tools.rehearsal.cpu.absent import HollowModule
from rlpatch.tools.rehearsal.cpu.cuda import returning
from rlpatch.tools.rehearsal.verl.rollout import Replica, Server, Weights, servers


class PartialServer(Server):
    """A rollout server with the recipe's call for responses that a weight sync may interrupt."""

    def generate_for_partial(self, prompt_ids: list[int], sampling_params: Mapping[str, Any], **_: object) -> Any:
        """Return a whole response's tokens and log-probs, and that it was not interrupted."""
        output = self.generate(prompt_ids, {**sampling_params, "logprobs": True})
        return output.token_ids, output.log_probs, False


class FullyAsyncvLLMReplica(Replica):
    """The recipe's replica, under the name that it imports."""

    server = PartialServer

    async def _idle(self) -> None:
        pass

    cancel = resume = reset_prefix_cache = wake_up = sleep = _idle


def load_into_servers(workers: Any) -> None:
    """Send each weight straight to the rollout servers as it is exported, in place of NCCL's broadcast."""
    from ray.util.collective import collective

    export = workers.DetachActorWorker._get_actor_params_generator

    def export_and_send(worker: object) -> Weights:
        receivers = servers() if torch.distributed.get_rank() == 0 else []
        for name, weight in export(worker):
            ray.get([server.load.remote({name: weight.detach().clone()}, None) for server in receivers])
            yield name, weight

    workers.DetachActorWorker._get_actor_params_generator = export_and_send
    workers.get_inference_model = returning(HollowModule("model"))
    collective.broadcast = returning(None)
    sys.modules["verl.utils.vllm.patch"] = HollowModule("patch")
