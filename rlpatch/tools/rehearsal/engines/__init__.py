"""Run the official wheels of vLLM and SGLang on the CPU, for `rehearse --engine`.

The servers, schedulers, caches, samplers, models and weight loading are their own, and each trainer drives them with
its own code. Each module gives the `VARIABLES` of a run, the fork server's `LATER_IMPORTS`, and `ADAPTERS`.
"""

from typing import Any

from rlpatch.tools.rehearsal.engines import sglang, vllm

REAL: dict[str, Any] = {"vllm": vllm, "sglang": sglang}
