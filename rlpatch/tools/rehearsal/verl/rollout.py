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
    """A Ray actor that generates responses, in place of verl's vLLM server."""

    def __init__(self, model_folder: str, response_length: int, *, replays_routes: bool, replica: int) -> None:
        self._sampler, self._response_length = Sampler(model_folder, replica), response_length
        self._replays_routes = replays_routes
        self._step: int | None = None

    def load(self, weights: Mapping[str, torch.Tensor], step: int | None) -> None:
        """Take the weights that the trainer exported at this step."""
        self._sampler.load(weights)
        self._step = step

    def generate(self, prompt_ids: list[int], sampling_params: Mapping[str, Any], **_: object) -> TokenOutput:
        """Return one response to the prompt, with the teacher's log-probs or the experts' routes if they are wanted."""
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
    """One rollout engine, which has one server."""

    server = Server

    async def launch_servers(self) -> None:
        """Start the server as a named actor, and wait until it answers."""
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
        """Have the training workers export their weights, in releases where waking does that."""
        await self._in_workers("wake_up")

    async def sleep(self) -> None:
        """Tell the training workers that generation has ended, in releases that expect it."""
        await self._in_workers("sleep")

    async def _in_workers(self, method: str) -> None:
        """Call the method in each training worker, before verl 0.7.1. There, waking is what exports the weights."""
        if not hasattr(RolloutReplica, "abort_all_requests") and self.rollout_mode.value == "hybrid":
            for pending in [getattr(worker, method).remote() for worker in self.workers]:
                await pending


Replica.__abstractmethods__ = frozenset()  # 0.6 also asks how to make workers of its own, which it never needs here


def servers() -> list[Any]:
    """Return the actor handles of the policy's rollout servers."""
    return [ray.get_actor(name) for name in ray.util.list_named_actors() if name.startswith(SERVERS)]


async def send_to_servers(weights: Weights, step: int | None) -> None:
    """Run an export, which needs every rank, and send the weights to the servers from rank 0."""
    exported = {name: tensor.detach().clone() for name, tensor in weights}
    for server in servers() if torch.distributed.get_rank() == 0 else ():
        await server.load.remote(exported, step)


class Adapter(BaseRollout):
    """The training worker's side of the rollout. Without Ray it only keeps the exported weights."""

    weights: dict[str, torch.Tensor]

    async def resume(self, tags: list[str]) -> None:
        """Do nothing, since the engine holds no device memory."""

    async def release(self) -> None:
        """Do nothing, since the engine holds no device memory."""

    # As on verl's own adapters, where it guards nothing: the body runs after the decorator has returned.
    @torch.no_grad()
    async def update_weights(self, weights: Weights | None, global_steps: int | None = None, **_: object) -> None:
        """Send the exported weights to the servers, or keep them if the engine is in this worker."""
        if weights is None:  # they have gone straight to the servers
            return
        if ray.is_initialized() and self.config.mode == "async":
            await send_to_servers(weights, global_steps)
        else:
            self.weights = {name: tensor.detach().clone() for name, tensor in weights}

    def generate_sequences(self, prompts: verl.DataProto) -> verl.DataProto:
        """Return a response to each prompt of a padded batch. Before verl 0.7 the engine may be in the workers."""
        journal.write("batch")  # the sampler gives both runs the same responses
        if "_sampler" not in vars(self):
            self._sampler = Sampler(self.model_config.path)
        self._sampler.load(self.weights)
        ids, mask, positions = (prompts.batch[key] for key in ("input_ids", "attention_mask", "position_ids"))
        width = self.config.response_length
        responses = torch.full((len(ids), width), prompts.meta_info["pad_token_id"])
        log_probs, response_mask = torch.full(responses.shape, -1.0), mask.new_zeros(responses.shape)
        for index, prompt in enumerate(ids):
            tokens, drawn_log_probs = self._sampler.sample(
                prompt[mask[index].bool()].tolist(), width, self.config.temperature
            )
            responses[index, : len(tokens)], log_probs[index, : len(tokens)] = (
                torch.tensor(tokens),
                torch.tensor(drawn_log_probs),
            )
            response_mask[index, : len(tokens)] = 1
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
