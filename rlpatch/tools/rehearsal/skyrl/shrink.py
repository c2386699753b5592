"""Shrink a SkyRL config. Keys of several releases are named, and those that a config lacks are ignored."""

from dataclasses import asdict

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.shrink import data, model, sizes
from rlpatch.tools.rehearsal.shrink.settings import Settings
from rlpatch.tools.rehearsal.shrink.sizes import Batch, Parallelism

ENGINE, PLACEMENT, POLICY = "generator.inference_engine.", "trainer.placement.", "trainer.policy."


def parallelism_of(settings: Settings, role: str) -> Parallelism:
    """Return the launch's layout for one role: policy, ref or critic."""
    ranks = settings[f"{PLACEMENT}{role}_num_nodes"] * settings[f"{PLACEMENT}{role}_num_gpus_per_node"]
    if settings["trainer.strategy"] == "megatron":
        return Parallelism.read(settings, f"trainer.{role}.megatron_config", ranks)
    return Parallelism(ranks, cp=settings[f"trainer.{role}.sequence_parallel_size"])


def keep_to_this_machine(settings: Settings) -> None:
    """Redirect the job's output and turn off its monitors, so that SkyRL can validate the config at full size."""
    folder = plan.current().own
    places = {"ckpt_path": "checkpoints", "export_path": "exports", "log_path": "logs"}
    settings.set({key: str(folder / name) for key, name in places.items()} | {"logger": "console"}, "trainer.")
    settings.set({f"{POLICY}model.lora.lora_sync_path": str(folder / "exports/lora")})
    off = settings.ending("profiler_config.enable", "enable_ray_gpu_monitor", "prometheus_stats", "annotations.enabled")
    settings.set(dict.fromkeys(off, False))
    if settings["trainer.resume_mode"] == "from_path":
        settings.set({"trainer.resume_mode": "none", "trainer.resume_path": None})
        journal.left_out("The checkpoint that the launch resumes from is not loaded.")
    if plan.current().tries_resume and settings["trainer.ckpt_interval"] > 0:
        _prepare_to_resume(settings)


def _prepare_to_resume(settings: Settings) -> None:
    """Keep the checkpoint before the last one, and have the resumed run load it."""
    journal.write("saves", optimizer=True)
    if settings["trainer.max_ckpts_to_keep"] in (0, 1):
        settings.set({"trainer.max_ckpts_to_keep": 2})
    if plan.current().resumed_steps is not None:
        settings.set({"trainer.resume_mode": "latest"})


def shrink(settings: Settings) -> None:
    """Shrink the model, layout, batch and data, and choose settings that run on a CPU."""
    if settings[f"{POLICY}model.path"] is None:
        raise ValueError(f"the launch sets no {POLICY}model.path")
    full = parallelism_of(settings, "policy")
    full.validate()
    layout = full.shrunk()
    trained = model.prepare(settings[f"{POLICY}model.path"], layout, sizes.spare_stages(settings, POLICY))
    _shrink_layout(settings, layout, trained)
    batch = _shrink_batch(settings, layout, trained)
    count = batch.whole * (plan.current().steps + 2) * 4
    prompts = data.prepare(settings["data.train_data"], count, trained, "prompt")
    settings.set({"train_data": [prompts.training], "val_data": [prompts.validation]}, "data.")
    settings.set({"num_workers": 0, "persistent_workers": False}, "data.dataloader.")
    if not prompts.is_users:
        settings.set({"environment.env_class": "letters"})
    _shrink_lengths(settings, prompts)
    _run_on_cpu(settings)
    if plan.current().has_real_engine:
        _use_vllm(settings, prompts)
    journal.write("shape", shape=asdict(layout) | {"dp": layout.dp})


def _shrink_layout(settings: Settings, layout: Parallelism, trained: model.Model) -> None:
    shares_ranks = settings[f"{PLACEMENT}colocate_all"] or settings[f"{PLACEMENT}colocate_policy_ref"]
    for role in ("policy", "ref", "critic"):
        role_layout = layout if shares_ranks or role != "ref" else parallelism_of(settings, role).shrunk()
        settings.set({f"{role}_num_nodes": 1, f"{role}_num_gpus_per_node": role_layout.ranks}, PLACEMENT)
        role_layout.write(settings, f"trainer.{role}.megatron_config")
        settings.lower(f"trainer.{role}.sequence_parallel_size", role_layout.cp)
        if settings[f"trainer.{role}.model.path"]:
            settings.add(f"trainer.{role}.model.path", str(trained.folder))
    if not trained.is_real:
        sizes.shrink_stages(settings, trained.layers)
    engines = dict.fromkeys((f"{kind}_parallel_size" for kind in ("pipeline", "data", "expert")), 1)
    ranks = trained.engine_ranks(layout)
    settings.set(engines | {"num_engines": layout.ranks // ranks, "tensor_parallel_size": ranks}, ENGINE)


def _shrink_batch(settings: Settings, layout: Parallelism, trained: model.Model) -> Batch:
    steps, mini = plan.current().steps, settings["trainer.policy_mini_batch_size"]
    batch = Batch.shrunk(
        settings["generator.n_samples_per_prompt"], mini, settings["trainer.train_batch_size"], layout.dp
    )
    settings.set({"n_samples_per_prompt": batch.samples, "eval_n_samples_per_prompt": 1}, "generator.")
    counts = {
        "train_batch_size": batch.whole,
        "policy_mini_batch_size": batch.mini,
        "critic_mini_batch_size": batch.mini,
    }
    settings.set(
        counts | {"max_training_steps": steps, "num_dummy_steps": steps, "eval_before_train": False}, "trainer."
    )
    for key in (*settings.ending("_batch_size_per_gpu"), "trainer.update_epochs_per_batch"):
        settings.lower(key, sizes.MICRO_BATCH)
    for key in ("trainer.hf_save_interval", "trainer.eval_interval"):
        settings.lower(key, steps)
    settings.lower("trainer.ckpt_interval", plan.current().save_interval)
    if settings["trainer.fully_async.enabled"]:
        stale = settings.lower("trainer.fully_async.max_staleness_steps", 1)
        settings.set({"trainer.fully_async.num_parallel_generation_workers": batch.mini * (stale + 1)})
    # The weights must move enough for a stale copy of them to show.
    settings.set({"lr": 1e-5 if trained.is_real else 1e-3, "num_warmup_steps": 0}, f"{POLICY}optimizer_config.")
    return batch


def _shrink_lengths(settings: Settings, prompts: data.Data) -> None:
    old = settings["generator.max_input_length"] + settings["generator.sampling_params.max_generate_length"]
    response = settings.lower("generator.sampling_params.max_generate_length", sizes.RESPONSE_TOKENS)
    settings.lower("generator.eval_sampling_params.max_generate_length", response)
    turns = settings.lower("generator.max_turns", 2) or 1
    longest_input = prompts.longest + (turns - 1) * (response + prompts.longest)
    settings.set({"trainer.max_prompt_length": prompts.longest, "generator.max_input_length": longest_input})
    settings.lower("trainer.algorithm.overlong_buffer_len", response // 4)
    if (tokens := settings["trainer.max_tokens_per_microbatch"]) and tokens > 0:
        settings.add("trainer.max_tokens_per_microbatch", sizes.token_budget(tokens, old, longest_input + response))


def _run_on_cpu(settings: Settings) -> None:
    if not plan.current().bf16:
        settings.set({"trainer.bf16": False, f"{ENGINE}model_dtype": "float32"})
        settings.add(f"{POLICY}megatron_config.optimizer_config_kwargs.bf16", False)
        settings.add(f"{POLICY}megatron_config.optimizer_config_kwargs.params_dtype", "float32")
    settings.set(dict.fromkeys(filter(settings.__getitem__, settings.ending("dropout")), 0.0))
    if settings["trainer.strategy"] != "megatron":
        settings.set({"trainer.flash_attn": False, "trainer.remove_microbatch_padding": False})
        settings.set({f"{POLICY}optimizer_config.max_grad_norm": 1e9})  # clipping would hide a wrong scale
    if settings[f"{ENGINE}weight_sync_backend"] != "nccl":
        journal.left_out(f"The {settings[f'{ENGINE}weight_sync_backend']} weight sync: whole weights are sent instead.")
        settings.set({f"{ENGINE}weight_sync_backend": "nccl"})
    if settings[f"{POLICY}model.fake_int4_qat.enabled"]:
        settings.set({f"{POLICY}model.fake_int4_qat.bf16_base_path": settings.changes.get(f"{POLICY}model.path")})


def _use_vllm(settings: Settings, prompts: data.Data) -> None:
    """Choose a small engine, which samples from the whole distribution and reports its log-probs."""
    if not settings[f"{PLACEMENT}colocate_all"]:
        raise ValueError(plan.ONLY_COLOCATED)
    engine: dict[str, object] = {"run_engines_locally": True, "external_proxy_url": None, "external_server_urls": None}
    settings.lower(f"{ENGINE}max_num_seqs", sizes.ENGINE_REQUESTS)
    engine |= {"weight_transfer_threshold_cuda_ipc_GB": 0}
    settings.set(engine | {"distributed_executor_backend": "mp", "speculative_config": None}, ENGINE)
    longest = 2 * (prompts.longest + sizes.RESPONSE_TOKENS)  # for two turns
    settings.add(f"{ENGINE}engine_init_kwargs.max_model_len", longest)
    settings.add(f"{ENGINE}router_init_kwargs.prometheus_host", "127.0.0.1")
    settings.set({"top_p": 1.0, "top_k": -1, "min_p": 0.0, "logprobs": 1}, "generator.sampling_params.")
