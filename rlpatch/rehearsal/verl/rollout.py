"""The transformers rollout, behind the same three classes as verl's vLLM rollout."""

from collections.abc import Iterable, Mapping
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from rlpatch.rehearsal.cpu.sampler import Sampler


class Server:
    def __init__(self, model_folder: str, response_length: int) -> None:
        self._sampler, self._response_length = Sampler(model_folder), response_length
        self._step: int | None = None

    def load(self, weights: Mapping[str, torch.Tensor], step: int | None) -> None:
        self._sampler.load(weights)
        self._step = step

    def generate(self, prompt_ids: list[int], sampling_params: Mapping[str, Any], **_: object) -> Any:
        temperature = sampling_params.get("temperature", 1.0)
        tokens, log_probs = self._sampler.sample(prompt_ids, self._response_length, temperature)
        extra = {"global_steps": self._step}
        return TokenOutput(token_ids=tokens, log_probs=log_probs, stop_reason="completed", extra_fields=extra)

    def sleep(self) -> None:
        pass

    def wake_up(self) -> None:
        pass


def _server_name(replica: int) -> str:
    return f"rehearsal-rollout-{replica}"


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        name = _server_name(self.replica_rank)
        server_class: Any = ray.remote(Server)
        server = server_class.options(name=name, num_cpus=0).remote(self.model_config.path, self.config.response_length)
        await server.wake_up.remote()
        self.servers, self._server_handle, self._server_address = [server], server, name


class Adapter(BaseRollout):
    """In the training worker. Without Ray it only keeps the weights, for tests to read."""

    weights: dict[str, torch.Tensor]

    async def resume(self, tags: list[str]) -> None:
        pass

    async def release(self) -> None:
        pass

    # As on verl's own adapters, where it guards nothing: the body runs after the decorator has returned.
    @torch.no_grad()
    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None, **_: object
    ) -> None:
        self.weights = {name: tensor.detach().clone() for name, tensor in weights}
        replica, position = divmod(torch.distributed.get_rank(), self.config.tensor_model_parallel_size)
        if position == 0 and ray.is_initialized():
            await ray.get_actor(_server_name(replica)).load.remote(self.weights, global_steps)
