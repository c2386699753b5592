"""The transformers rollout, behind the same three classes as verl's vLLM rollout."""

from collections.abc import Iterable, Mapping
from typing import Any

import ray
import torch
import verl
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.cpu.sampler import Sampler

Weights = Iterable[tuple[str, torch.Tensor]]
SERVERS = "rehearsal-rollout"


class Server:
    def __init__(self, model_folder: str, response_length: int, *, replays_routes: bool, replica: int) -> None:
        self._sampler, self._response_length = Sampler(model_folder, replica), response_length
        self._replays_routes = replays_routes
        self._step: int | None = None

    def load(self, weights: Mapping[str, torch.Tensor], step: int | None) -> None:
        self._sampler.load(weights)
        self._step = step

    def generate(self, prompt_ids: list[int], sampling_params: Mapping[str, Any], **_: object) -> Any:
        extra: dict[str, object] = {"global_steps": self._step}
        if (count := sampling_params.get("prompt_logprobs")) is not None:
            extra["prompt_ids"], extra["prompt_logprobs"] = self._sampler.top(prompt_ids, count)
        most = min(sampling_params.get("max_tokens") or self._response_length, self._response_length)
        tokens, log_probs = self._sampler.sample(prompt_ids, most, sampling_params.get("temperature", 1.0))
        return TokenOutput(
            token_ids=tokens,
            log_probs=log_probs if sampling_params.get("logprobs", True) else None,
            routed_experts=self._sampler.routes([*prompt_ids, *tokens]) if self._replays_routes else None,
            stop_reason="completed",
            extra_fields=extra,
        )

    def _idle(self, *_: object, **__: object) -> None:
        pass

    sleep = wake_up = abort_all_requests = resume_generation = start_profile = stop_profile = _idle
    clear_kv_cache = release_kv_cache = resume_kv_cache = _idle


class Replica(RolloutReplica):
    server = Server

    async def launch_servers(self) -> None:
        role = "rehearsal-teacher" if getattr(self, "is_teacher_model", False) else SERVERS
        name, server_class = f"{role}-{self.rollout_mode.value}-{self.replica_rank}", ray.remote(self.server)
        replays_routes = getattr(self.config, "enable_rollout_routing_replay", False)
        server = server_class.options(name=name, num_cpus=0)
        server = server.remote(
            self.model_config.path,
            self.config.response_length,
            replays_routes=replays_routes,
            replica=self.replica_rank,
        )
        await server.wake_up.remote()
        self.servers, self._server_handle, self._server_address = [server], server, name

    async def wake_up(self) -> None:
        await self._in_workers("wake_up")

    async def sleep(self) -> None:
        await self._in_workers("sleep")

    async def _in_workers(self, method: str) -> None:
        """Before 0.7.1, waking the engine is what makes the workers export their weights."""
        if not hasattr(RolloutReplica, "abort_all_requests") and self.rollout_mode.value == "hybrid":
            for pending in [getattr(worker, method).remote() for worker in self.workers]:
                await pending


Replica.__abstractmethods__ = frozenset()  # 0.6 also asks how to make workers of its own, which it never needs here


def servers() -> list[Any]:
    return [ray.get_actor(name) for name in ray.util.list_named_actors() if name.startswith(SERVERS)]


async def send_to_servers(weights: Weights, step: int | None) -> None:
    """Every rank takes part in an export, and gets all of it."""
    exported = {name: tensor.detach().clone() for name, tensor in weights}
    for server in servers() if torch.distributed.get_rank() == 0 else ():
        await server.load.remote(exported, step)


class Adapter(BaseRollout):
    """In the training worker. Without Ray it only keeps the weights, for tests to read."""

    weights: dict[str, torch.Tensor]

    async def resume(self, tags: list[str]) -> None:
        pass

    async def release(self) -> None:
        pass

    # As on verl's own adapters, where it guards nothing: the body runs after the decorator has returned.
    @torch.no_grad()
    async def update_weights(self, weights: Weights | None, global_steps: int | None = None, **_: object) -> None:
        if weights is None:  # they have gone straight to the servers
            return
        if ray.is_initialized() and self.config.mode == "async":
            await send_to_servers(weights, global_steps)
        else:
            self.weights = {name: tensor.detach().clone() for name, tensor in weights}

    def generate_sequences(self, prompts: Any) -> Any:
        """Before 0.7 the engine may live in the workers, and answer a whole padded batch."""
        journal.write("batch")  # each row gets the same sample in both runs
        if "_sampler" not in vars(self):
            self._sampler = Sampler(self.model_config.path)
        self._sampler.load(self.weights)
        ids, mask, positions = (prompts.batch[key] for key in ("input_ids", "attention_mask", "position_ids"))
        width = self.config.response_length
        responses = torch.full((len(ids), width), prompts.meta_info["pad_token_id"])
        log_probs, response_mask = torch.full(responses.shape, -1.0), mask.new_zeros(responses.shape)
        for row, prompt in enumerate(ids):
            tokens, scores = self._sampler.sample(prompt[mask[row].bool()].tolist(), width, self.config.temperature)
            responses[row, : len(tokens)], log_probs[row, : len(tokens)] = torch.tensor(tokens), torch.tensor(scores)
            response_mask[row, : len(tokens)] = 1
        tensors = {
            "prompts": ids,
            "responses": responses,
            "input_ids": torch.cat([ids, responses], -1),
            "attention_mask": torch.cat([mask, response_mask], -1),
            "position_ids": torch.cat([positions, positions[..., -1:] + 1 + torch.arange(width)], -1),
            **({"rollout_log_probs": log_probs} if self.config.calculate_log_probs else {}),
        }
        used_up = ("raw_prompt_ids", "multi_modal_data")
        return verl.DataProto.from_dict(
            tensors, {k: v for k, v in prompts.non_tensor_batch.items() if k not in used_up}
        )
