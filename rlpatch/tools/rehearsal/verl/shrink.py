"""Shrink a verl config. Keys of several releases are named, and those that a config lacks are ignored."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.engines import sglang
from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.shrink import data, model, sizes
from rlpatch.tools.rehearsal.shrink.settings import Settings
from rlpatch.tools.rehearsal.shrink.sizes import Batch, Parallelism
from rlpatch.tools.rehearsal.verl.platform import ROLLOUT as ENGINE

WORKERS = "actor_rollout_ref."
ACTOR, REF, ROLLOUT, MODEL = (f"{WORKERS}{part}" for part in ("actor", "ref", "rollout", "model"))
WORKER_COUNTS = ("agent.num_workers", "reward.num_workers", "filter_overlong_prompts_workers", "num_data_storage_units")
# They choose kernels in MindSpeed, which replaces parts of Megatron on an Ascend NPU.
NPU_KERNELS = (
    *("use_flash_attn", "use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb", "swiglu"),
    *("use_naive_l2norm", "context_parallel_algo", "use_distributed_optimizer"),
)


def parallelism_of(settings: Settings, role: str = ACTOR) -> Parallelism:
    """Return the launch's layout for one role. Under FSDP, Ulysses counts as context parallelism."""
    ranks = settings["trainer.nnodes"] * settings["trainer.n_gpus_per_node"]
    if settings[f"{ACTOR}.strategy"] == "megatron":
        return Parallelism.read(settings, f"{role}.megatron", ranks)
    return Parallelism(ranks, cp=max(settings[key] or 1 for key in settings.ending("ulysses_sequence_parallel_size")))


def has_critic(settings: Settings) -> bool:
    """Return whether the launch trains a critic."""
    wanted = settings["critic.enable"]
    return bool(settings["algorithm.adv_estimator"] == "gae" if wanted is None else wanted)


def _with_critic(settings: Settings, *roles: str) -> tuple[str, ...]:
    """Return these sections of the config, and the critic's if there is one."""
    return (*roles, "critic") if has_critic(settings) else roles


def shrink(settings: Settings) -> None:
    """Shrink the model, layout, batch and data, and choose settings that run on a CPU in the run's folder."""
    full = parallelism_of(settings)
    full.validate()
    layout = full.shrunk()
    trained = model.prepare(str(settings[f"{MODEL}.path"]), layout, sizes.spare_stages(settings, ACTOR))
    _shrink_layout(settings, layout, trained)
    batch = _shrink_batch(settings, layout, trained)
    prompts = _use_data(settings, trained, batch.whole * (plan.current().steps + 2) * 4)
    _shrink_lengths(settings, prompts, (full.cp, layout.cp))
    _use_reward(settings, prompts)
    _run_on_cpu(settings, trained)
    if plan.current().has_real_engine:
        _use_real_engine(settings, prompts)
    _keep_to_the_folder(settings)
    journal.write("shape", shape=asdict(layout) | {"dp": layout.dp})


def _engine_is_apart(settings: Settings) -> bool:
    return settings[f"{WORKERS}hybrid_engine"] is False or bool(settings[f"{ROLLOUT}.nnodes"])


def _shrink_layout(settings: Settings, layout: Parallelism, trained: model.Model) -> None:
    settings.set({"trainer.nnodes": 1, "trainer.n_gpus_per_node": layout.ranks})
    for role in _with_critic(settings, ACTOR, REF):
        layout.write(settings, f"{role}.megatron")
    for key in settings.ending("ulysses_sequence_parallel_size"):
        settings.lower(key, layout.cp)
    for key in settings.ending("fsdp_size"):
        settings.lower(key, layout.ranks)
    if not trained.is_real:
        sizes.shrink_stages(settings, trained.layers)
    # The rollout engines share the ranks, or there is one on a rank of its own.
    is_apart = _engine_is_apart(settings)
    engine = dict.fromkeys(("data_parallel_size", "expert_parallel_size", "pipeline_model_parallel_size"), 1)
    # Before the checkpoint engines, even an engine's own workers set up the actor's Megatron layout.
    gpus = 1 if is_apart and f"{ROLLOUT}.checkpoint_engine.backend" in settings else trained.engine_ranks(layout)
    settings.set(engine | {"tensor_model_parallel_size": gpus}, f"{ROLLOUT}.")
    for section in ("rollout.", f"{ROLLOUT}.") if is_apart else ():
        settings.set({"nnodes": 1, "n_gpus_per_node": gpus}, section)
    settings.set(
        {f"{MODEL}.path": str(trained.folder), f"{MODEL}.hf_config_path": None, f"{MODEL}.tokenizer_path": None}
    )
    if has_critic(settings):
        settings.set(dict.fromkeys(("critic.model.path", "critic.model.tokenizer_path"), str(trained.folder)))
    if settings["distillation.enabled"]:
        settings.set({"distillation.nnodes": 1, "distillation.n_gpus_per_node": 1})
        for key in settings.ending(".model_path"):
            teacher = {"model_path": str(trained.folder), "inference.name": ENGINE, "num_replicas": 0}
            teacher |= {"inference.tensor_model_parallel_size": 1, "inference.max_model_len": None}
            settings.set(teacher if key.startswith("distillation.") else {}, key.removesuffix("model_path"))
        journal.left_out("The teacher model: the student's starting weights are used in its place.")


def _shrink_batch(settings: Settings, layout: Parallelism, trained: model.Model) -> Batch:
    steps, mini = plan.current().steps, settings[f"{ACTOR}.ppo_mini_batch_size"]
    whole = settings["data.train_batch_size"] or mini * (settings["async_training.require_batches"] or 1)
    batch = Batch.shrunk(settings[f"{ROLLOUT}.n"], mini, whole, layout.dp)
    settings.set({f"{ROLLOUT}.n": batch.samples, f"{ROLLOUT}.val_kwargs.n": 1})
    settings.set({f"{role}.ppo_mini_batch_size": batch.mini for role in _with_critic(settings, ACTOR)})
    for key in settings.ending("micro_batch_size_per_gpu"):
        settings.lower(key, sizes.MICRO_BATCH)
    for key in settings.ending("micro_batch_size"):
        settings.lower(key, sizes.MICRO_BATCH * layout.ranks)
    for key in settings.ending(".ppo_epochs", ".parameter_sync_step"):
        settings.lower(key, 2)
    if "async_training.require_batches" in settings:
        syncs = settings.lower("async_training.trigger_parameter_sync_step", steps)
        settings.set({"async_training.require_batches": batch.whole // batch.mini})
        settings.set({"rollout.total_rollout_steps": batch.whole * -(-steps // syncs) * syncs})
    else:
        generated = settings["data.gen_batch_size"] and batch.whole * (
            2 if settings["data.gen_batch_size"] > whole else 1
        )
        settings.set({"data.train_batch_size": batch.whole, "data.gen_batch_size": generated})
        settings.set({"trainer.total_training_steps": steps})
    for key in ("trainer.test_freq", "rollout.test_freq"):
        settings.lower(key, steps)
    settings.lower("trainer.save_freq", plan.current().save_interval)
    settings.set({"trainer.val_before_train": False, "trainer.val_only": False, "trainer.critic_warmup": 0})
    # The weights must move enough for a stale copy of them to show.
    optimizer = {"lr": 1e-5 if trained.is_real else 1e-3, "lr_warmup_steps": -1, "lr_warmup_steps_ratio": 0.0}
    for role in _with_critic(settings, ACTOR):
        settings.set(optimizer | {"lr_decay_steps": 1000}, f"{role}.optim.")
    return batch


def _use_data(settings: Settings, trained: model.Model, count: int) -> data.Data:
    keys = settings["data.prompt_key"], settings["data.image_key"]
    prompts = data.prepare(settings["data.train_files"], count, trained, *keys)
    files = {"train_files": prompts.training, "val_files": prompts.validation, "val_batch_size": None}
    settings.set(files | {"dataloader_num_workers": 0, "seed": settings["data.seed"] or 0}, "data.")
    if not prompts.is_users:
        settings.set({"data.custom_cls.path": None, "data.custom_cls.name": None})
    if not trained.is_real:
        settings.set({f"{MODEL}.custom_chat_template": None})
    if settings[f"{ROLLOUT}.multi_turn.enable"]:
        settings.set({"tool_config_path": None, "interaction_config_path": None}, f"{ROLLOUT}.multi_turn.")
        journal.left_out("Tools and interactions are not called, so each conversation has one turn.")
    return prompts


def _shrink_lengths(settings: Settings, prompts: data.Data, cp: tuple[int, int]) -> None:
    old = settings["data.max_prompt_length"] + settings["data.max_response_length"]
    response = min(settings["data.max_response_length"], sizes.RESPONSE_TOKENS)
    settings.set({"data.max_prompt_length": prompts.longest, "data.max_response_length": response})
    lengths = {"prompt_length": prompts.longest, "response_length": response, "max_model_len": None}
    settings.set(lengths, f"{ROLLOUT}.")
    for key in filter(settings.__getitem__, settings.ending("max_token_len_per_gpu")):
        if key.startswith(WORKERS) or (key.startswith("critic.") and has_critic(settings)):
            settings.add(key, sizes.token_budget(settings[key], old, prompts.longest + response, cp))
    for key in settings.ending(".max_resp_len"):
        settings.lower(key, response)
    for key in settings.ending(".overlong_buffer_cfg.len", ".overlong_buffer.len"):
        settings.lower(key, response // 4)


def _use_reward(settings: Settings, prompts: data.Data) -> None:
    """Point verl at the rehearsal's reward function, and save for that function which one the launch has.

    Later releases have the old section too, which only some of their entry points read.
    """
    old, new = "custom_reward_function.", "reward.custom_reward_function."
    sections = {"compute_score": new if f"{new}path" in settings else old}
    if f"{new}path" in settings and settings[f"{old}path"]:
        sections["compute_score_by_old_key"] = old
    metric = settings["algorithm.filter_groups.metric"] if settings["algorithm.filter_groups.enable"] else None
    for function_name, section in sections.items():
        path, name = settings[f"{section}path"], settings[f"{section}name"] or "compute_score"
        is_here = not path or "://" in path or os.path.isfile(path)
        if path and not (is_here and prompts.is_users):
            why = "its data is" if is_here else "it is"
            journal.left_out(f"The reward function in {path} is not called, since {why} not on this machine.")
        launch_reward = {"scores": prompts.is_users and is_here, "path": path, "name": name, "filter": metric}
        (plan.current().shared / f"{function_name}.json").write_text(json.dumps(launch_reward))
        settings.set({"path": str(Path(__file__).with_name("reward_file.py")), "name": function_name}, section)
    for key in filter(settings.__getitem__, ("reward_model.enable", "reward.reward_model.enable")):
        settings.add(key, False)
        journal.left_out("The reward model is not run.")
    for key in settings.ending("sandbox_fusion.url"):
        settings.add(key, None)


def _run_on_cpu(settings: Settings, trained: model.Model) -> None:
    dtype = "bfloat16" if plan.current().bf16 else "float32"
    settings.set(
        {f"{ROLLOUT}.name": plan.current().engine, "trainer.device": "cpu" if "trainer.use_v1" in settings else "cuda"}
    )
    if settings[f"{ROLLOUT}.name"] == "trtllm":  # verl refuses this for every other engine
        settings.lower(f"{ROLLOUT}.moe_tensor_parallel_size", 1)
    if settings[f"{ROLLOUT}.checkpoint_engine.backend"] not in (None, "naive"):
        settings.add(f"{ROLLOUT}.checkpoint_engine.backend", ENGINE)
    if settings["trainer.device"] == "npu" or settings.ending(".context_parallel_algo"):
        journal.left_out("MindSpeed's changes to Megatron for NPUs: plain megatron-core is run.")
        for key in settings.ending(*(f".override_transformer_config.{name}" for name in NPU_KERNELS)):
            settings.remove(key)
    settings.set(dict.fromkeys(settings.ending(*WORKER_COUNTS), 1))
    settings.set(dict.fromkeys(filter(settings.__getitem__, settings.ending("dropout", "_pdrop")), 0.0))
    for role in _with_critic(settings, ACTOR, REF):
        if settings[f"{ACTOR}.strategy"] == "megatron":
            settings.set({f"{role}.megatron.dtype": dtype})
            # verl's own loader for Hugging Face's files knows only dense models, so there `hooks` draws the weights.
            if settings[f"{role}.megatron.use_mbridge"] is not False:
                settings.set({f"{role}.megatron.use_dist_checkpointing": False})
        else:
            _run_fsdp_on_cpu(settings, role, dtype)
    if settings[f"{ACTOR}.megatron.use_megatron_fsdp"] and dtype == "float32" and settings["trainer.save_freq"] > 0:
        settings.set({"trainer.save_freq": -1})
        journal.left_out("Megatron-FSDP saves checkpoints only of a 16-bit model. --bf16 rehearses them.")
    if not trained.is_real:
        settings.set({f"{MODEL}.lora_adapter_path": None, f"{MODEL}.lora.adapter_path": None})


def _use_real_engine(settings: Settings, prompts: data.Data) -> None:
    """Choose a small engine, which samples from the whole distribution and reports its log-probs."""
    if _engine_is_apart(settings):
        raise ValueError(plan.ONLY_COLOCATED)
    is_sglang = plan.current().engine == "sglang"  # vLLM's CPU platform turns its graphs off by itself
    engine: dict[str, object] = {"dtype": "bfloat16" if plan.current().bf16 else "float32"}
    settings.lower(f"{ROLLOUT}.max_num_seqs", sizes.ENGINE_REQUESTS)
    engine |= {"max_model_len": prompts.longest + sizes.RESPONSE_TOKENS}
    engine |= {"checkpoint_engine.update_weights_bucket_megabytes": sizes.SYNC_MEGABYTES, "enforce_eager": is_sglang}
    settings.set(engine | {"top_p": 1.0, "top_k": -1, "calculate_log_probs": True, "quantization": None}, f"{ROLLOUT}.")
    settings.set({f"{MODEL}.mtp.enable_rollout": False})
    for key, value in sglang.SETTINGS.items() if is_sglang else ():
        settings.add(f"{ROLLOUT}.engine_kwargs.sglang.{key}", value)


def _run_fsdp_on_cpu(settings: Settings, role: str, dtype: str) -> None:
    section = f"{role}.fsdp_config" if role != "critic" else "critic.fsdp"
    section = section if settings.ending(f"{section}.param_offload") else "critic.model.fsdp_config"
    settings.set({f"{section}.dtype": dtype, f"{role}.use_torch_compile": False})
    settings.add(f"{section}.mixed_precision", dict.fromkeys(("param_dtype", "reduce_dtype"), dtype))
    settings.add(f"{'critic.model' if role == 'critic' else MODEL}.override_config.attn_implementation", "sdpa")
    # Its gradients are compared after clipping, which would hide a wrong scale.
    settings.set({f"{role}.grad_clip": 1e9, f"{role}.optim.clip_grad": 1e9})


def _prepare_to_resume(settings: Settings) -> None:
    """Keep the checkpoint before the last one, and have the resumed run load it."""
    loaded = settings[f"{ACTOR}.checkpoint.load_contents"] or settings[f"{ACTOR}.checkpoint.save_contents"]
    journal.write("saves", optimizer=loaded is None or "optimizer" in loaded)
    settings.set({key: 2 for key in settings.ending("_ckpt_to_keep") if settings[key] == 1})
    if settings["trainer.remove_previous_ckpt_in_save"]:
        settings.set({"trainer.remove_previous_ckpt_in_save": False})
    if plan.current().resumed_steps is not None:
        settings.add("trainer.resume_mode", "auto")


def _keep_to_the_folder(settings: Settings) -> None:
    folder = plan.current().own
    places = {"default_local_dir": str(folder / "checkpoints"), "default_hdfs_dir": None, "resume_from_path": None}
    places |= {
        key: settings[f"trainer.{key}"] and str(folder / "exports")
        for key in ("rollout_data_dir", "validation_data_dir")
    }
    settings.set(places | {"logger": ["console"], "log_val_generations": 0}, "trainer.")
    if settings["trainer.resume_mode"] == "resume_path":
        settings.add("trainer.resume_mode", "disable")
        journal.left_out("The checkpoint that the launch resumes from is not loaded.")
    if plan.current().tries_resume and (settings["trainer.save_freq"] or 0) > 0:
        _prepare_to_resume(settings)
    off = settings.ending("profiler.enable", "prometheus.enable", "skip_rollout")
    settings.set(dict.fromkeys(filter(settings.__getitem__, off), False))
    settings.set(
        dict.fromkeys(settings.ending("profiler.steps", "profiler.tool", "trace.backend", "timeline_json_file"))
    )
