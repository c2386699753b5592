"""The trainers' own adapters for vLLM and SGLang. Only the engines, which need a GPU, are mocked."""

import asyncio
import importlib
import importlib.abc
import importlib.machinery
import sys
from unittest.mock import AsyncMock, MagicMock

import pytest

import rlpatch
from rlpatch.core.hook import running
from rlpatch.tools.rehearsal.cpu.absent import HollowModule
from rlpatch.tools.rehearsal.ranks import fork_ranks
from rlpatch.tools.rehearsal.task import Task
from rlpatch.trainers.verl.rollout import ROLLOUT_SITES
from tests.support import RELEASE, TRAINER, claimed, status

ENGINES = {"vllm": "0.11.0", "sglang": "0.5.5", "openai": "1.0"}
DELAY = 0.05


class HollowEngines(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ENGINES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return HollowModule(spec.name)

    def exec_module(self, module):
        module.__version__ = ENGINES[module.__name__.partition(".")[0]]


def pretend_engines_are_installed(folder):
    for engine, version in ENGINES.items():
        (folder / f"{engine}-{version}.dist-info").mkdir()
        (folder / f"{engine}-{version}.dist-info/METADATA").write_text(f"Name: {engine}\nVersion: {version}\n")
    sys.path.append(str(folder))
    sys.meta_path.append(HollowEngines())


async def slowly(*_, **__):
    await asyncio.sleep(DELAY)


def without_engine(cls, **attributes):
    """Return an instance whose constructor, which starts the engine, has not run."""
    instance = object.__new__(type(cls.__name__, (cls,), {"__getattr__": lambda _, name: MagicMock(), "__del__": id}))
    vars(instance).update(attributes)
    return instance


def slow_engine():
    engine = AsyncMock()
    for call in (engine.wake_up.remote, engine.sleep.remote, engine.clear_kv_cache.remote, engine.flush_cache):
        call.side_effect = slowly
    engine.resume_memory_occupation.side_effect = engine.release_memory_occupation.side_effect = slowly
    return engine


def vllm_adapter():
    if RELEASE.version.release < (0, 7):
        import time

        module = importlib.import_module("verl.workers.rollout.vllm_rollout.vllm_rollout_spmd")
        engine = MagicMock()
        model = engine.llm_engine.model_executor.driver_worker.worker.model_runner.model
        engine.wake_up.side_effect = engine.sleep.side_effect = lambda *_, **__: time.sleep(DELAY)
        model.load_weights.side_effect = engine.sleep.side_effect
        return without_engine(module.vLLMRollout, inference_engine=engine)
    module = importlib.import_module("verl.workers.rollout.vllm_rollout.vllm_rollout")
    module.BucketedWeightSender = lambda **_: AsyncMock()  # it shares CUDA memory with the engine
    engine = slow_engine()
    engine.collective_rpc.remote = slowly
    return without_engine(module.ServerAdapter, server_handle=engine, rollout_rank=0, replica_rank=0, _has_server=True)


def sglang_adapter():
    module = importlib.import_module("verl.workers.rollout.sglang_rollout.sglang_rollout")
    mesh = {"infer_tp": MagicMock(get_local_rank=lambda: 0)}
    config = MagicMock(get=lambda *_: None, update_weights_bucket_megabytes=1)
    return without_engine(module.ServerAdapter, _engine=slow_engine(), device_mesh=mesh, config=config, _pd_role=None)


@pytest.mark.skipif(TRAINER != "verl", reason="SkyRL has one client")
@pytest.mark.parametrize(
    "make_adapter",
    [
        pytest.param(vllm_adapter, marks=claimed("vLLM adapter")),
        pytest.param(sglang_adapter, marks=claimed("SGLang adapter")),
    ],
)
def test_verls_adapter_is_timed(workers, tmp_path, make_adapter):
    async def cycle(adapter):
        await adapter.resume(tags=["weights"])
        await adapter.update_weights(iter(()))
        await adapter.release()

    def rank():
        pretend_engines_are_installed(tmp_path)
        rlpatch.apply(strict=True)
        asyncio.run(cycle(make_adapter()))

    fork_ranks(1, rank)
    phases = status(tmp_path)["ranks"][0]["phases"]
    assert min(phases[name] for name in ("rollout_wake", "rollout_sleep", "weight_transfer")) >= DELAY


@pytest.mark.skipif(TRAINER != "verl", reason="SkyRL has one client")
def test_every_rollout_site_of_verl_is_wrapped_when_it_is_imported(workers, tmp_path):
    expected = [site for sites in ROLLOUT_SITES.values() for site in sites if RELEASE.expects(site)]

    def rank():
        pretend_engines_are_installed(tmp_path)
        rlpatch.apply()
        for site in expected:
            importlib.import_module(site.module)
        return {site.target: running["timing"].sites[site.target].reason for site in expected}

    assert len(expected) >= 12
    assert fork_ranks(1, rank) == [{site.target: "wrapped" for site in expected}]


@pytest.mark.skipif(TRAINER != "skyrl", reason="verl has adapters")
@claimed("vLLM adapter")
def test_skyrls_client_is_timed(workers, tmp_path):
    async def cycle(url):
        from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient

        client = RemoteInferenceClient(proxy_url=url, server_urls=[url], data_parallel_size=1, tokenizer=MagicMock())
        await client.wake_up()
        output = await client.generate(
            {"prompt_token_ids": [[5, 6]], "sampling_params": {"max_tokens": 3, "temperature": 1}}
        )
        await client.sleep()
        await client.teardown()
        return output["response_ids"]

    def rank():
        from rlpatch.tools.rehearsal.skyrl.server import Server

        rlpatch.apply(strict=True)
        return asyncio.run(cycle(Server(str(Task(tmp_path).write().model)).url))

    assert len(fork_ranks(1, rank)[0][0]) == 3
    assert set(status(tmp_path)["ranks"][0]["phases"]) == {"rollout_wake", "generate", "rollout_sleep"}
