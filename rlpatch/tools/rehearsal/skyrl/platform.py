"""Give SkyRL the letters task, and a way to send weights that needs no GPU."""

import io
import os
import urllib.request
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from rlpatch.tools.rehearsal.cpu.cuda import returning

if TYPE_CHECKING:
    from torch import Tensor

Weights = Iterable[tuple[str, "Tensor"]]


class WeightSender:
    """Sends the weights that SkyRL exports to the rollout server over HTTP, in place of NCCL or CUDA IPC."""

    skyrl_handles_prefix_cache_reset = skyrl_force_disable_expandable_segments = skyrl_empty_cache_after_send = False

    def __init__(self, url: str | None, export: Callable[[], Weights]) -> None:
        self._url, self._export = url, export
        self.weights: dict[str, Tensor] = {}

    def send_weights(self) -> None:
        """Export the weights and send them, as SkyRL 0.4 and later ask."""
        self._send(self._export())

    async def send_chunks(self, chunks: Iterable[Any], **_: object) -> None:
        """Send weights that are already exported, as SkyRL 0.3 asks."""
        self._send(pair for chunk in chunks for pair in zip(chunk.names, chunk.tensors, strict=True))

    def _send(self, weights: Weights) -> None:
        import torch

        self.weights = {name: tensor.detach().clone() for name, tensor in weights}
        if self._url and os.environ["RANK"] == "0":
            body = io.BytesIO()
            torch.save(self.weights, body)
            urllib.request.urlopen(f"{self._url}/weights", body.getvalue()).close()


def _send_weights_over_http(worker: Any) -> None:
    async def init_weight_sync_state(self: Any, client: Any, engine_config: Any) -> None:
        import torch

        source = self._build_weight_source(torch.float32, "nccl") if hasattr(self, "_build_weight_source") else ()
        export = (lambda: source) if isinstance(source, Iterable) else source.iter_full  # 0.5 renamed __iter__
        sender = WeightSender(engine_config.external_proxy_url, export)
        self._weight_sync_engine = self._weight_transfer_sender = sender
        self._weight_sync_inference_client = client

    worker.Worker.init_weight_sync_state = init_weight_sync_state


def _register_task(gym: Any) -> None:
    gym.register(id="letters", entry_point="rlpatch.tools.rehearsal.skyrl.letters:Letters")


WITHOUT_VLLM: dict[str, Callable[[Any], object]] = {
    "skyrl.backends.skyrl_train.workers.worker": _send_weights_over_http,
}
ADAPTERS: dict[str, Callable[[Any], object]] = {
    "skyrl.train.utils.utils": lambda module: vars(module).update(peer_access_supported=returning(False)),
    "skyrl_gym": _register_task,
}
