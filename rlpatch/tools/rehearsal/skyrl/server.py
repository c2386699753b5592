"""The transformers rollout behind vLLM's HTTP routes, so that SkyRL's real client talks to it."""

import io
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import torch

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.cpu.sampler import Sampler


class Server(ThreadingHTTPServer):
    """A rollout engine on a loopback port, served from a thread of this process."""

    request_queue_size = 256

    def __init__(self, model_folder: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._sampler, self._lock, self._asleep = Sampler(model_folder), threading.Lock(), False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, route: str, body: bytes) -> dict[str, Any]:
        """Handle one request, and return the body of the response."""
        with self._lock:
            if route == "/weights":
                self._sampler.load(torch.load(io.BytesIO(body), weights_only=True))
            elif route.endswith("/v1/generate"):
                return self._generate(route, json.loads(body))
            elif route in ("/sleep", "/wake_up"):
                self._asleep = route == "/sleep"
            return {"success": True, "world_size": 1, "is_sleeping": self._asleep}

    def _generate(self, route: str, request: dict[str, Any]) -> dict[str, Any]:
        sampling = request["sampling_params"]
        tokens, log_probs = self._sampler.sample(request["token_ids"], sampling["max_tokens"], sampling["temperature"])
        choice = {"token_ids": tokens, "logprobs": {"content": [{"logprob": log_prob} for log_prob in log_probs]}}
        if route.startswith("/skyrl/"):  # its own route, for router replay
            from skyrl.backends.skyrl_train.inference_servers.generate_wire import pack_routed_experts

            routes = self._sampler.routes([*request["token_ids"], *tokens])
            choice["routed_experts"] = pack_routed_experts(routes[sampling.get("routed_experts_prompt_start", 0) :])
        return {"choices": [choice | {"finish_reason": "stop" if tokens[-1] == self._sampler.end else "length"}]}

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Record the error in the journal. SkyRL's client would retry for a minute, and then blame the connection."""
        super().handle_error(request, client_address)
        if not isinstance(error := sys.exc_info()[1], ConnectionError):
            journal.write("error", text=f"The CPU substitute for the rollout engine failed: {error!r}")


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        """Send the server's answer as JSON."""
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # SkyRL's client finds packed arrays by their exact bytes, so there must be no spaces.
        answer = json.dumps(self.server.answer(urlsplit(self.path).path, body), separators=(",", ":")).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def do_GET(self) -> None:
        """Answer as for a POST."""
        self.do_POST()

    def log_message(self, *_: object) -> None:
        """Keep requests out of the job's log."""
