"""The CPU time that watching vLLM adds to a decode step, as a share of such a step on a GPU.

    scripts/environments.py verl-0.9.1+vllm python benchmarks/engine_cost.py

Real vLLM generates from a small model, and the outputs of its last full step are kept. Three costs are timed on them:
the core's statistics and their trip to the server, rlpatch's wrapper in the server, and the adding up in its reporter.
Only the first is on the engine's own path, but all are counted. The GPU's times are those of Qwen3-8B on four H100s,
from the public log that `whole_step.py` names. Generation is only part of a step, so its share of that is less.
"""

import asyncio
import importlib
import sys
import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

import rlpatch
from rlpatch.telemetry import recorder
from rlpatch.telemetry.generation.periods import Periods
from rlpatch.tools.rehearsal.task import Task
from tests.harness import offline_vllm

GPU_STEP_S = {1: 4.5e-3, 370: 11.9e-3}  # by samples
MOST_SHARE, CALLS = 0.005, 2000


def each(work):
    return min(timeit.repeat(work, number=CALLS, repeat=5)) / CALLS


def outputs_of(engine, samples):
    """Return the core's outputs for one step with this many samples, and the time of its statistics."""
    from vllm import SamplingParams

    core, sampling = engine.llm_engine.engine_core, SamplingParams(max_tokens=16, ignore_eos=True)
    for index in range(samples):
        engine.llm_engine.add_request(f"{samples}-{index}", {"prompt_token_ids": [1, 2]}, sampling)
    outputs = [core.get_output() for _ in range(6)][-1]
    assert len(outputs.outputs) == samples
    seconds = each(core.engine_core.scheduler.make_stats)
    core.abort_requests([output.request_id for output in outputs.outputs])
    return outputs, seconds


def trip_s(outputs):
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    encoder, decoder = MsgpackEncoder(), MsgpackDecoder(type(outputs))
    messages = (type(outputs)(scheduler_stats=stats) for stats in (outputs.scheduler_stats, None))
    with_stats, without = (each(lambda sent=sent: decoder.decode(encoder.encode(sent))) for sent in messages)
    return with_stats - without


def receiving_s(engine, outputs):
    """Return the time of one call of the client's own method, whether or not it is wrapped, on a queue that is full."""
    from vllm.v1.engine.core_client import AsyncMPClient

    async def receive_all():
        client = SimpleNamespace(vllm_config=engine.llm_engine.vllm_config, outputs_queue=asyncio.Queue())
        client._ensure_output_queue_task = int
        for _ in range(CALLS):
            client.outputs_queue.put_nowait(outputs)
        began = time.perf_counter()
        for _ in range(CALLS):
            await AsyncMPClient.get_output_async(client)
        return (time.perf_counter() - began) / CALLS

    return min(asyncio.run(receive_all()) for _ in range(5))


def main():
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        offline_vllm.install()
        importlib.import_module("rlpatch.tools.rehearsal.engines.vllm_worker").CACHED_SAMPLES = 1024
        model = Task(Path(folder)).write().model
        engine = offline_vllm.start(
            model, with_drafts=False, max_model_len=32, max_num_seqs=512, disable_log_stats=False
        )
        for samples, step_s in GPU_STEP_S.items():
            outputs, statistics_s = outputs_of(engine, samples)
            stock_s = receiving_s(engine, outputs)
            rlpatch.apply(dir=folder)
            recorder.current().disconnect()  # so that the readings stay here, to be timed apart
            wrapper_s, readings = receiving_s(engine, outputs) - stock_s, recorder.current()._inbox.take()
            rlpatch.undo()
            adding_s = min(timeit.repeat(lambda of=readings: Periods().entries(of, time.time() + 60), number=1))
            costs = {"core": statistics_s + trip_s(outputs), "server": wrapper_s, "reporter": adding_s / len(readings)}
            share = sum(costs.values()) / step_s
            parts = ", ".join(f"{name} {1e6 * seconds:.1f}" for name, seconds in costs.items())
            print(f"{samples} samples: {1e6 * sum(costs.values()):.0f} µs ({parts}), {share:.2%} of {1e3 * step_s} ms")
            missed |= share >= MOST_SHARE
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
