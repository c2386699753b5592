"""Each rule has a case that trips it, and a near miss."""

import re
from typing import NamedTuple

import pytest
from packaging.version import Version

from rlpatch.rule_names import RULES
from rlpatch.tools.check.releases import tables
from rlpatch.trainers.tested import TESTED
from tests.support import ROOT
from tests.unit.tools.check.launches import ACTOR, LAUNCHES, MEGATRON, MODEL, POLICY, ROLLOUT, script

VERL_RELEASES = ("0.5.0", "0.6.1", "0.7.1", "0.8.0", "0.9.1")
DDP, TRANSFORMER = f"++{MEGATRON}.override_ddp_config", f"++{MEGATRON}.override_transformer_config"
BY_TOKENS, BUDGET = f"{ACTOR}.use_dynamic_bsz=True", f"{ACTOR}.ppo_max_token_len_per_gpu"
TP, PP, CP = (f"{MEGATRON}.{name}_parallel_size" for name in ("tensor_model", "pipeline_model", "context"))
VPP, EP = f"{MEGATRON}.virtual_pipeline_model_parallel_size", f"{MEGATRON}.expert_model_parallel_size"
MICRO, MINI = f"{ACTOR}.ppo_micro_batch_size_per_gpu", f"{ACTOR}.ppo_mini_batch_size"
ULYSSES = f"{ACTOR}.ulysses_sequence_parallel_size"
EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
GATHER = f"{DDP}.overlap_param_gather=True {DDP}.overlap_grad_reduce=True"
SKY_GATHER, SKY_REDUCE = (f"{POLICY}.ddp_config.overlap_{name}=true" for name in ("param_gather", "grad_reduce"))
CHUNKS = f"{MEGATRON}.entropy_from_logits_with_chunking=True {ACTOR}.entropy_coeff=0.001"
FULL_RECOMPUTE = f"{TRANSFORMER}.recompute_granularity=full"
DOUBLE_BUFFER = "--use-megatron-fsdp --fsdp-double-buffer"

OPTIM, CHECKPOINT = f"{ACTOR}.optim", f"{ACTOR}.checkpoint"
OVERRIDES, SKY_OVERRIDES = f"++{OPTIM}.override_optimizer_config", f"{POLICY}.optimizer_config_kwargs"
BETAS = f"++{OPTIM}.betas=[0.85,0.98]"
SAVES = "trainer.save_freq=7"
ASYNC, SKY_ASYNC = f"{SAVES} {CHECKPOINT}.async_save=True", f"{POLICY}.async_dist_ckpt_save=true"
KEEPS_ONE = f"{SKY_ASYNC} trainer.max_ckpts_to_keep=1"
WEIGHTS_ONLY = f"{SAVES} {CHECKPOINT}.save_contents=[model]"
CPU_ADAM, PRECISION_AWARE = (
    f"{OVERRIDES}.{name}=True" for name in ("optimizer_cpu_offload", "use_precision_aware_optimizer")
)
SKY_CPU_ADAM, SKY_PRECISION_AWARE = (text.replace(OVERRIDES, SKY_OVERRIDES) for text in (CPU_ADAM, PRECISION_AWARE))
RESHARDABLE, SKY_RESHARDABLE = (f"{part}.dist_ckpt_optim_fully_reshardable" for part in (MEGATRON, POLICY))
LARGE_SAVES = f"{SAVES} {MODEL}.path=org/Model-14B {TP}=2"
PER_TOKEN = f"{TRANSFORMER}.calculate_per_token_loss=True {TRANSFORMER}.moe_aux_loss_coeff=0.02"
SKY_PER_TOKEN = f"{POLICY}.transformer_config_kwargs.calculate_per_token_loss=true {POLICY}.moe_aux_loss_coeff=0.02"
SKY_PER_TOKEN += f" {POLICY}.moe_router_load_balancing_type=seq_aux_loss"
OFFLOADED_MASTERS = f"{PRECISION_AWARE} {MEGATRON}.optimizer_offload=True"


class Case(NamedTuple):
    rule: str
    severity: str
    launch: str  # its kind, and then the pins; the newest release is the default
    trip: str
    miss: str  # added after `trip`, unless it starts with "only" or "on"


CASES = [
    Case("unknown-key", "error", "fsdp", "trainer.total_epoch=3", "only trainer.total_epochs=3"),
    Case("unknown-key", "error", "fsdp", "trainer.my_own=3", "only +trainer.my_own=3"),
    Case("unknown-key", "error", "fsdp", f"{TP}=2", "model_engine=megatron"),
    Case("unknown-key", "error", "megatron", f"{ULYSSES}=1", f"only {CP}=1"),
    Case("unknown-key", "error", "fsdp", "ray_init.num_cpus=4", "on verl==0.5.0"),
    Case("unknown-key", "warning", "fsdp", "+trainer.total_epoch=3", "only +data.min_response_length=3"),
    Case("unknown-key", "error", "skyrl", "trainer.epoch=3", "only trainer.policy.model_config_kwargs.epoch=3"),
    Case(
        "too-big",
        "error",
        "fsdp",
        f"{MODEL}.path=org/Model-405B",
        f"trainer.nnodes=16 {ROLLOUT}.tensor_model_parallel_size=16",
    ),
    Case("too-few-gpus", "warning", "fsdp", "CUDA_VISIBLE_DEVICES=0,1,2,3", "trainer.n_gpus_per_node=4"),
    Case("too-few-gpus", "warning", "skyrl", "CUDA_VISIBLE_DEVICES=0", "only CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7"),
    Case("small-micro-batches", "note", "fsdp", f"{MINI}=64 {MICRO}=1", f"{MICRO}=8"),
    Case("eager-rollout", "note", "fsdp", f"{ROLLOUT}.enforce_eager=True", "on verl==0.5.0"),
    Case("token-budget", "error", "fsdp verl==0.6.1", "data.max_response_length=9000", "on verl==0.7.1"),
    Case("token-budget", "error", "fsdp verl==0.5.0", "data.max_response_length=9000", f"{ROLLOUT}.name=sglang"),
    Case(
        "parallel-sizes",
        "error",
        "skyrl",
        "trainer.critic.model.path=a",
        "trainer.placement.critic_num_gpus_per_node=8",
    ),
    Case(
        "parallel-sizes", "error", "skyrl", "trainer.placement.ref_num_nodes=2", "trainer.algorithm.use_kl_loss=false"
    ),
    Case("unread-setting", "warning", "megatron", f"{MODEL}.lora_rank=8", f"{MODEL}.lora.rank=8"),
    Case("unread-setting", "warning", "fsdp", f"{MODEL}.lora.rank=8", f"{MODEL}.lora_rank=8"),
    Case("unread-setting", "warning", "fsdp verl==0.7.1", "++algorithm.filter_groups.enable=True", "on verl==0.9.1"),
    Case("bad-argument", "error", "fsdp", "trainer.experiment_name=lr=1", "only trainer.experiment_name=lr-1"),
    Case("key-exists", "error", "fsdp", "+trainer.val_before_train=True", "only ++trainer.val_before_train=True"),
    Case("bad-argument", "error", "fsdp", "trainer.logger=console,wandb", "only trainer.logger=[console,wandb]"),
    Case("bad-argument", "error", "fsdp", "trainer.save_freq = 5", "only trainer.save_freq=5"),
    Case("bad-argument", "error", "skyrl", "+trainer.epochs=3", "only trainer.epochs=3"),
    Case("bad-value", "error", "fsdp", "data.max_response_length=1024*8", "data.max_response_length=8192"),
    Case("bad-value", "warning", "fsdp", f"{ACTOR}.use_kl_loss=Flase", f"{ACTOR}.use_kl_loss=False"),
    Case("bad-value", "error", "fsdp", f"{ROLLOUT}.mode=sync", "on verl==0.6.1"),
    Case("bad-value", "error", "fsdp", f"{ACTOR}.strategy=megatron", "model_engine=megatron"),
    Case("bad-value", "error", "fsdp", "model_engine=megatorn", "model_engine=megatron"),
    Case("bad-value", "error", "fsdp verl==0.7.1", "model_engine=megatron", "on verl==0.8.0"),
    Case("missing-setting", "error", "fsdp", f"{MICRO}=null", BY_TOKENS),
    Case("missing-setting", "error", "fsdp", f"{ACTOR}.use_kl_loss=True", BY_TOKENS),
    Case("conflicting-settings", "error", "fsdp", f"{ACTOR}.ppo_micro_batch_size=16", f"{MICRO}=null"),
    Case("conflicting-settings", "error", "fsdp", f"{ULYSSES}=2 {MODEL}.use_remove_padding=False", f"{ULYSSES}=1"),
    Case("conflicting-settings", "error", "fsdp", f"{ROLLOUT}.log_prob_use_dynamic_bsz=True", BY_TOKENS),
    Case(
        *("conflicting-settings", "error", "skyrl"),
        *("trainer.algorithm.use_kl_in_reward=true", "trainer.algorithm.use_kl_loss=false"),
    ),
    Case("conflicting-settings", "error", "lm", "--use-torch-fsdp2 --fp16", "only --use-torch-fsdp2 --bf16"),
    Case("unread-setting", "warning", "megatron", f"{MODEL}.enable_gradient_checkpointing=True", FULL_RECOMPUTE),
    Case("unread-setting", "warning", "megatron", f"{MODEL}.use_liger=True", f"{MODEL}.use_liger=False"),
    Case("unread-setting", "warning", "megatron", f"+{ACTOR}.entropy_checkpointing=True", "only"),
    Case(
        *("unread-setting", "warning", "megatron verl==0.8.0"),
        *(f"++{ACTOR}.entropy_from_logits_with_chunking=True", "on verl==0.9.1"),
    ),
    Case(
        "unread-setting", "warning", "megatron verl==0.5.0", f"{MEGATRON}.use_mbridge=True {GATHER}", "on verl==0.6.1"
    ),
    Case("unread-setting", "error", "fsdp", "custom_reward_function.path=score.py", "on verl==0.8.0"),
    Case("unread-setting", "warning", "fsdp", "reward_model.reward_manager=dapo", "reward.reward_manager.name=dapo"),
    Case("unread-setting", "warning", "fsdp", f"{ACTOR}.freeze_vision_tower=True", "on verl==0.7.1"),
    Case("unread-setting", "warning", "fsdp", "reward_model.reward_manager=dapo", "reward_model.reward_manager=naive"),
    Case("unread-setting", "note", "fsdp", f"{BUDGET}=4096", f"{BY_TOKENS} {MICRO}=null"),
    Case("unread-setting", "warning", "skyrl", f"{POLICY}.tensor_model_parallel_size=2", "trainer.strategy=megatron"),
    Case(
        *("fused-kernels", "warning", "megatron"),
        *(f"{MODEL}.use_fused_kernels=True {MODEL}.use_remove_padding=False", f"{MODEL}.use_remove_padding=True"),
    ),
    Case(
        "megatron-fsdp",
        "warning",
        "megatron",
        f"{MEGATRON}.use_megatron_fsdp=True",
        f"{MEGATRON}.use_megatron_fsdp=False",
    ),
    Case("group-size", "warning", "fsdp", f"{ROLLOUT}.n=1", "algorithm.adv_estimator=gae"),
    Case("group-size", "warning", "skyrl", "generator.n_samples_per_prompt=1", "generator.n_samples_per_prompt=2"),
    Case("parallel-sizes", "error", "megatron", f"{BY_TOKENS} {TP}=4 {PP}=2 {CP}=2", "trainer.nnodes=2"),
    Case("parallel-sizes", "error", "megatron", f"{TP}=2 {EP}=8", f"{MEGATRON}.expert_tensor_parallel_size=1"),
    Case("parallel-sizes", "error", "fsdp", f"{ULYSSES}=3", f"{ULYSSES}=4"),
    Case("parallel-sizes", "error", "fsdp", f"{ROLLOUT}.tensor_model_parallel_size=16", "trainer.nnodes=2"),
    Case(
        *("parallel-sizes", "error", "skyrl"),
        *("generator.inference_engine.num_engines=4", "trainer.placement.colocate_all=false"),
    ),
    Case(
        *("parallel-sizes", "error", "skyrl-megatron"),
        *("trainer.ref.megatron_config.tensor_model_parallel_size=3", "trainer.algorithm.use_kl_loss=false"),
    ),
    Case("parallel-sizes", "error", "lm", "--tensor-model-parallel-size=3", "--tensor-model-parallel-size=4"),
    Case("batch-sizes", "error", "fsdp", f"{MINI}=128", f"{MINI}=64"),
    Case("batch-sizes", "error", "fsdp", f"{BY_TOKENS} {MINI}=1", f"{MINI}=2"),
    Case("batch-sizes", "error", "fsdp", f"{MICRO}=3", BY_TOKENS),
    Case("batch-sizes", "error", "fsdp", f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=64", "on verl==0.7.1"),
    Case("batch-sizes", "error", "fsdp verl==0.8.0", f"{MINI}=24", "on verl==0.9.1"),
    Case("batch-sizes", "error", "skyrl", "trainer.policy_mini_batch_size=24", "trainer.train_batch_size=48"),
    Case(
        "batch-sizes", "error", "skyrl", "trainer.micro_train_batch_size_per_gpu=3", "generator.n_samples_per_prompt=3"
    ),
    Case("batch-sizes", "error", "lm", "--global-batch-size=24", "--micro-batch-size=1"),
    Case("token-budget", "error", "fsdp", f"{BY_TOKENS} {BUDGET}=2047", f"{BUDGET}=2048"),
    Case("token-budget", "error", "fsdp", f"{BY_TOKENS} {BUDGET}=1024", f"{ULYSSES}=2"),
    Case("token-budget", "error", "megatron", f"{BY_TOKENS} {BUDGET}=1024 {TP}=2", f"{CP}=2"),
    Case("virtual-pipeline", "error", "megatron", f"{VPP}=2 {PP}=4 {MICRO}=16", f"{MICRO}=8"),
    Case("virtual-pipeline", "error", "megatron", f"{VPP}=2", f"{PP}=2"),
    Case(
        *("virtual-pipeline", "error", "lm"),
        "--pipeline-model-parallel-size=4 --num-layers-per-virtual-pipeline-stage=1 --global-batch-size=24",
        "--global-batch-size=32",
    ),
    Case("stale-weights", "error", "megatron", GATHER, f"{TP}=8"),
    Case("stale-weights", "error", "skyrl-megatron skyrl==0.4.0", f"{SKY_GATHER} {SKY_REDUCE}", f"only {SKY_REDUCE}"),
    Case("stale-weights", "error", "skyrl-megatron skyrl==0.4.0", f"{SKY_GATHER} {SKY_REDUCE}", "on skyrl==0.5.0"),
    Case(
        *("conflicting-settings", "error", "skyrl-megatron"),
        *(f"{SKY_REDUCE} {POLICY}.transformer_config_kwargs.calculate_per_token_loss=true", "on skyrl==0.4.0"),
    ),
    Case(
        *("overlap-gradients", "error", "skyrl-megatron"),
        *(f"{SKY_REDUCE} trainer.max_tokens_per_microbatch=8192", f"only {SKY_REDUCE}"),
    ),
    Case(
        *("overlap-gradients", "error", "megatron"),
        f"{DDP}.overlap_grad_reduce=True {TRANSFORMER}.delay_wgrad_compute=True",
        f"{DDP}.delay_wgrad_compute=True",
    ),
    Case("param-gather", "warning", "megatron", f"{DDP}.overlap_param_gather=True", f"{DDP}.overlap_grad_reduce=True"),
    Case("param-gather", "error", "lm", "--overlap-param-gather", "--overlap-grad-reduce"),
    Case("tp-comm-overlap", "error", "megatron", f"{TP}=2 {TRANSFORMER}.tp_comm_overlap=True", f"only {TP}=2"),
    Case("tp-comm-overlap", "error", "lm", "--tp-comm-overlap", "--sequence-parallel"),
    Case("logits-memory", "warning", "fsdp", f"{BY_TOKENS} {BUDGET}=35000", f"{BUDGET}=17000"),
    Case("logits-memory", "warning", "megatron", f"{BY_TOKENS} {BUDGET}=35000", f"{TP}=4"),
    Case("logits-memory", "warning", "fsdp", f"{BY_TOKENS} {BUDGET}=35000", f"{MODEL}.use_fused_kernels=True"),
    Case("entropy-chunking", "error", "megatron", CHUNKS, f"{MICRO}=1"),
    Case("expandable-segments", "error", "fsdp verl==0.9.1 vllm==0.20.0", EXPANDABLE, "on vllm==0.20.1"),
    Case("expandable-segments", "error", "fsdp", f"{EXPANDABLE} {ROLLOUT}.name=sglang", EXPANDABLE[:-4] + "False"),
    Case("expandable-segments", "warning", "fsdp", EXPANDABLE.replace("CUDA_", ""), f"{ROLLOUT}.name=hf"),
    Case("expandable-segments", "error", "skyrl skyrl==0.3.0 vllm==0.19.0", EXPANDABLE, "on vllm==0.20.1"),
    Case("max-connections", "warning", "fsdp", "CUDA_DEVICE_MAX_CONNECTIONS=1", "model_engine=megatron"),
    Case("max-connections", "note", "fsdp verl==0.8.0", "", "CUDA_DEVICE_MAX_CONNECTIONS=8"),
    Case(
        "max-connections",
        "error",
        "lm",
        "CUDA_DEVICE_MAX_CONNECTIONS=1 --use-megatron-fsdp",
        "only --use-megatron-fsdp",
    ),
    Case("fsdp-fusion", "error", "lm", "--use-torch-fsdp2", "--no-gradient-accumulation-fusion"),
    Case("fsdp-fusion", "error", "lm megatron-core==0.18.2", DOUBLE_BUFFER, "on megatron-core==0.19.0"),
    Case("fsdp-fusion", "warning", "lm", DOUBLE_BUFFER, "only --use-megatron-fsdp"),
    Case("autograd-leak", "note", "megatron", f"{PP}=2", "on megatron-bridge==0.6.0"),
    Case("autograd-leak", "note", "megatron verl==0.6.1", "", "on verl==0.9.1"),
    Case("budget-overrun", "note", "fsdp verl==0.8.0", BY_TOKENS, "on verl==0.9.1"),
    Case("offload-host-peak", "note", "megatron verl==0.7.1", f"{MEGATRON}.param_offload=True", "on verl==0.8.0"),
    Case("moe-recompute", "warning", "megatron verl==0.7.1", f"{FULL_RECOMPUTE} {EP}=2", "on verl==0.8.0"),
    Case("fixed-later", "warning", "megatron verl==0.5.0", f"{ROLLOUT}.temperature=0.7", "on verl==0.6.1"),
    Case("micro-batch-hang", "warning", "fsdp verl==0.7.1", BY_TOKENS, "trainer.use_legacy_worker_impl=disable"),
    *(
        Case("unread-setting", "warning", f"megatron verl=={release}", BETAS, f"only {OPTIM}.weight_decay=0.2")
        for release in VERL_RELEASES
    ),
    Case("unread-setting", "warning", "megatron", BETAS, f"{OPTIM}.betas=[0.9,0.999]"),
    Case("unread-setting", "warning", "megatron", BETAS, f"{OVERRIDES}.adam_beta2=0.98"),
    Case("unread-setting", "warning", "fsdp", f"{ACTOR}.grad_clip=0.3", f"only {BETAS} {OPTIM}.clip_grad=0.3"),
    Case("unread-setting", "warning", "fsdp", f"{MODEL}.tiled_mlp.enabled=True", "on verl==0.7.1"),
    Case(
        "unread-setting",
        "warning",
        "megatron",
        f"{OPTIM}.exp_avg_dtype=bf16",
        f"{OPTIM}.use_precision_aware_optimizer=True",
    ),
    Case(
        "unread-setting",
        "note",
        "megatron verl==0.6.1",
        f"{MEGATRON}.sequence_parallel=False",
        f"{MEGATRON}.sequence_parallel=True",
    ),
    Case(
        "unread-setting",
        "warning",
        "skyrl-megatron",
        "trainer.policy.model_config_kwargs.rope_theta=500",
        "trainer.strategy=fsdp",
    ),
    Case("async-save", "warning", "megatron", ASYNC, "trainer.save_freq=-1"),
    Case("async-save", "warning", "megatron", ASYNC, f"{CHECKPOINT}.save_contents=[model]"),
    Case("async-save", "warning", "megatron verl==0.8.0", ASYNC, f"{CHECKPOINT}.async_save=False"),
    Case(
        "async-save",
        "warning",
        "megatron verl==0.7.1",
        f"{ASYNC} trainer.use_legacy_worker_impl=disable",
        f"only {ASYNC}",
    ),
    Case("async-save", "error", "megatron verl==0.6.1", ASYNC, f"{MEGATRON}.use_mbridge=True"),
    Case("async-save", "error", "megatron", f"{ASYNC} {MEGATRON}.use_dist_checkpointing=True", f"only {ASYNC}"),
    Case("async-save", "warning", "fsdp", ASYNC, "on verl==0.6.1"),
    Case("async-save", "warning", "skyrl-megatron", KEEPS_ONE, "trainer.max_ckpts_to_keep=2"),
    Case("async-save", "warning", "skyrl-megatron skyrl==0.4.0", KEEPS_ONE, "trainer.ckpt_path=s3://bucket/run"),
    Case("async-save", "note", "skyrl-megatron", SKY_ASYNC, "trainer.ckpt_interval=-1"),
    *(
        Case("weights-only-resume", "warning", f"megatron verl=={release}", WEIGHTS_ONLY, "trainer.resume_mode=disable")
        for release in VERL_RELEASES
    ),
    Case("weights-only-resume", "warning", "megatron", WEIGHTS_ONLY, f"{CHECKPOINT}.save_contents=[model,optimizer]"),
    Case("weights-only-resume", "warning", "megatron", WEIGHTS_ONLY, PRECISION_AWARE),
    Case(
        "weights-only-resume",
        "warning",
        "megatron",
        f"trainer.resume_mode=resume_path {CHECKPOINT}.load_contents=[model]",
        "trainer.val_only=True",
    ),
    Case("weights-only-resume", "warning", "megatron", WEIGHTS_ONLY, f"{CHECKPOINT}.save_contents=[extra]"),
    Case("cpu-optimizer-resume", "warning", "megatron", f"{SAVES} {CPU_ADAM}", "trainer.resume_mode=disable"),
    Case(
        "cpu-optimizer-resume",
        "warning",
        "megatron verl==0.8.0",
        f"{SAVES} {CPU_ADAM} {PRECISION_AWARE}",
        f"{RESHARDABLE}=True",
    ),
    Case(
        "cpu-optimizer-resume",
        "warning",
        "megatron",
        f"{SAVES} {CPU_ADAM} {PRECISION_AWARE} {RESHARDABLE}=True",
        "on verl==0.8.0",
    ),
    Case("cpu-optimizer-resume", "warning", "megatron verl==0.7.1", f"{SAVES} {CPU_ADAM}", PRECISION_AWARE),
    Case(
        "cpu-optimizer-resume",
        "warning",
        "skyrl-megatron skyrl==0.4.0",
        f"{SKY_CPU_ADAM} {SKY_RESHARDABLE}=true",
        "on skyrl==0.5.0",
    ),
    Case("gathered-save", "warning", "megatron verl==0.7.1", LARGE_SAVES, "on verl==0.8.0"),
    Case("gathered-save", "warning", "megatron verl==0.7.1", LARGE_SAVES, f"{MODEL}.path=org/Model-2B"),
    Case(
        "gathered-save",
        "warning",
        "megatron",
        f"{LARGE_SAVES} {RESHARDABLE}=True",
        f"{MEGATRON}.distrib_optim_fully_reshardable_mem_efficient=True",
    ),
    Case(
        "gathered-save",
        "warning",
        "skyrl-megatron",
        f"trainer.policy.model.path=org/Model-4B {SKY_RESHARDABLE}=true",
        "trainer.ckpt_interval=-1",
    ),
    Case("per-token-loss", "warning", "megatron verl==0.8.0", PER_TOKEN, "on verl==0.9.1"),
    Case(
        "per-token-loss",
        "warning",
        "megatron verl==0.6.1",
        PER_TOKEN,
        f"{TRANSFORMER}.moe_router_load_balancing_type=none",
    ),
    Case("per-token-loss", "warning", "skyrl-megatron skyrl==0.4.0", SKY_PER_TOKEN, "on skyrl==0.5.0"),
    Case("partial-offload", "note", "megatron verl==0.8.0", OFFLOADED_MASTERS, "on verl==0.9.1"),
    Case("partial-offload", "note", "megatron verl==0.6.1", OFFLOADED_MASTERS, f"only {PRECISION_AWARE}"),
    Case("partial-offload", "note", "skyrl-megatron", SKY_PRECISION_AWARE, SKY_CPU_ADAM),
    *(
        Case("debug-variable", "warning", kind, "CUDA_LAUNCH_BLOCKING=1", "CUDA_LAUNCH_BLOCKING=0")
        for kind in ("megatron", "skyrl", "lm")
    ),
    Case("debug-variable", "warning", "fsdp", "TORCH_DISTRIBUTED_DEBUG=DETAIL", "TORCH_DISTRIBUTED_DEBUG=INFO"),
]
SHELL_RULES = {"masked-by-pipe", "masked-by-trailing-command", "broken-continuation"}  # in test_exit_status.py
each_case = pytest.mark.parametrize("case", CASES, ids=[f"{case.rule}-{index}" for index, case in enumerate(CASES)])


def run(check, launch, changes, *more_pins):
    kind, *pins = launch.split()
    pins = ["verl==0.9.1", "skyrl==0.5.0", *pins, *more_pins]
    return check(script(kind, changes), *(f"--trainer={pin}" for pin in pins))


@each_case
def test_the_rule_trips(check, case):
    result = run(check, case.launch, case.trip)
    findings = [finding for finding in result.found(case.rule) if finding["severity"] == case.severity]
    assert findings, result.data["findings"]
    assert all(finding[part] for finding in findings for part in ("line", "message", "fix", "source"))
    assert result.status == int(bool(result.rules("error")))


@each_case
def test_the_near_miss_does_not(check, case):
    how, _, rest = case.miss.partition(" ")
    changes = {"only": rest, "on": case.trip}.get(how, f"{case.trip} {case.miss}")
    result = run(check, case.launch, changes, *([rest] if how == "on" else []))
    assert case.rule not in result.rules("error", case.severity)


def test_every_rule_has_a_case_and_is_documented():
    assert {case.rule for case in CASES} | SHELL_RULES == set(RULES) - {"crowded-rollout"}  # in test_memory.py
    assert set(re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/rules.md").read_text(), re.M)) == set(RULES)


@pytest.mark.parametrize("kind", LAUNCHES)
def test_a_sound_launch_draws_no_error_or_warning_on_any_release(check, kind):
    pins = [f"verl=={release}" for release in VERL_RELEASES] + ["skyrl==0.3.0", "skyrl==0.4.0", "verl"]
    assert [run(check, kind, "", pin).rules("error", "warning") for pin in pins] == [[]] * len(pins)


def test_a_finding_names_the_line_of_its_setting_and_the_nearest_real_key(check):
    text = script("fsdp", f"{ACTOR}.ppo_mini_batchsize=8 trainer.save_freq=5")
    (finding,) = check(text).found("unknown-key")
    assert "ppo_mini_batchsize" in text.split("\n")[finding["line"] - 1]
    assert (finding["severity"], finding["fix"]) == ("error", f"Did you mean {MINI}?")


def test_the_keys_of_another_backend_are_one_finding(check):
    for pin, switch in (("0.9.1", "model_engine=megatron"), ("0.7.1", "--config-name=ppo_megatron_trainer")):
        (finding,) = run(check, f"fsdp verl=={pin}", f"{TP}=2 {PP}=2").found("unknown-key")
        assert finding["keys"] == [TP, PP]
        assert switch in finding["fix"]


@pytest.mark.parametrize(
    ("launcher", "severity"), [("rlpatch run --", "note"), ("rlpatch run --disable overlap --", "error")]
)
def test_a_fault_that_rlpatch_fixes_is_no_error_under_it(check, launcher, severity):
    (finding,) = check(f"{launcher} {script('megatron', GATHER)}", "--trainer=verl==0.9.1").found("stale-weights")
    assert finding["severity"] == severity
    assert "overlap patch fixes it" in finding["fix"]
    assert check(script("megatron", GATHER), "--patched").status == 0


@pytest.mark.parametrize(
    ("rule", "launch", "changes", "key", "patch"),
    [
        ("async-save", "megatron", ASYNC, f"{CHECKPOINT}.async_save", "checkpoint"),
        ("async-save", "skyrl-megatron", KEEPS_ONE, f"{POLICY}.async_dist_ckpt_save", "checkpoint"),
        ("async-save", "fsdp", ASYNC, f"{CHECKPOINT}.async_save", None),
        ("weights-only-resume", "megatron", WEIGHTS_ONLY, f"{CHECKPOINT}.save_contents", "checkpoint"),
        ("cpu-optimizer-resume", "megatron", f"{SAVES} {CPU_ADAM}", "optimizer_cpu_offload", "checkpoint"),
        ("gathered-save", "megatron verl==0.7.1", LARGE_SAVES, RESHARDABLE, None),
        ("per-token-loss", "megatron verl==0.8.0", PER_TOKEN, "calculate_per_token_loss", "backports"),
        ("per-token-loss", "skyrl-megatron skyrl==0.4.0", SKY_PER_TOKEN, "calculate_per_token_loss", None),
        ("partial-offload", "megatron verl==0.8.0", OFFLOADED_MASTERS, "use_precision_aware_optimizer", "backports"),
    ],
)
def test_a_finding_names_its_setting_and_any_patch_that_fixes_it(check, rule, launch, changes, key, patch):
    (finding,) = run(check, launch, changes).found(rule)
    assert finding["keys"][0].endswith(key)
    assert re.findall(r"whose (\w+) patch fixes it", finding["fix"]) == ([patch] if patch else [])


def test_an_unread_key_is_found_without_advice_for_it_and_may_stop_the_job_if_it_was_added(check):
    (added,) = run(check, "megatron", f"+{OPTIM}.num_cycles=2").found("unread-setting")
    (in_config,) = run(check, "fsdp", f"{ACTOR}.fsdp_config.dtype=float16").found("unread-setting")
    assert ["stops at start" in finding["message"] for finding in (added, in_config)] == [True, False]


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_checkout_that_names_an_unread_key_more_often_is_taken_to_read_it(check, tmp_path, is_changed):
    stock = "config.betas\n" * tables.unread("verl", Version("0.9.1"), "megatron").mentions["betas"]
    files = {
        "trainer/config/ppo_trainer.yaml": "actor_rollout_ref: {actor: {strategy: megatron, optim: {betas: [0.9, 1]}}}",
        "version/version": "0.9.1",
        "engine/fsdp.py": "Adam(betas=config.betas)",
        "optimizer.py": stock + ("beta1, beta2 = config.betas" if is_changed else "adam_betas = betas_of(config)"),
    }
    for name, text in files.items():
        (file := tmp_path / "verl" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    assert bool(check(f"python -m verl.trainer.main_ppo {BETAS}").found("unread-setting")) != is_changed


def test_a_rule_is_suppressed_by_an_option_or_a_comment(check):
    text = script("fsdp", f"{MICRO}=3 {ROLLOUT}.n=1")
    assert check(text).rules("error", "warning") == ["batch-sizes", "group-size"]
    assert check(text, "--ignore", "batch-sizes").rules("error", "warning") == ["group-size"]
    assert check(f"# rlpatch: ignore batch-sizes, group-size\n{text}").rules("error", "warning") == []
    assert "did you mean 'batch-sizes'" in check(text, "--ignore", "batch_size").complaint


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("verl.trainer.main_ppo", "my_project.async_main"),
        lambda text: text.replace("main_ppo", "main_ppo --config-name=mine"),
        lambda text: text.replace("trainer.nnodes=1", "$MORE_OPTIONS"),
        lambda text: "source cluster.env\n" + text.replace("nnodes=1", "nnodes=${NODES:-1}"),
    ],
    ids=["own entry point", "own config", "unknown arguments", "unread file"],
)
def test_an_error_that_rests_on_a_guess_is_a_warning(check, change):
    text = script("fsdp", f"{MICRO}=16")
    assert check(text, "--trainer=verl==0.9.1").rules("error") == ["batch-sizes"]
    result = check(change(text), "--trainer=verl==0.9.1")
    assert (result.rules("error"), result.rules("warning")[:1]) == ([], ["batch-sizes"])


def test_with_no_release_given_an_error_must_hold_on_all_that_fit(check):
    assert check(script("fsdp", f"{MICRO}=3")).rules("error") == ["batch-sizes"]
    (finding,) = check(script("fsdp", f"{ROLLOUT}.mode=sync")).found("bad-value")
    assert finding["severity"] == "warning"
    assert "--trainer" in finding["message"]


def test_another_config_group_makes_its_keys_unknowable(check):
    changes = f"hydra.searchpath=[pkg://mine.config] actor@{ACTOR}=mine {ACTOR}.engine.tp=2"
    assert run(check, "fsdp", changes).rules("error", "warning") == []


def test_an_engine_whose_config_merges_two_files_is_known(check):
    assert run(check, "fsdp verl==0.8.0", f"model_engine=mindspeed {ACTOR}.mindspeed.param_offload=True").status == 0


def test_a_key_of_other_releases_is_not_taken_for_a_misspelling(check):
    (finding,) = run(check, "megatron", f"{MEGATRON}.grad_offload=True").found("unknown-key")
    assert finding["fix"] == "Remove it. If the job runs on another release, say so: --trainer verl==0.8.0."


def test_vllms_fault_is_an_error_only_if_its_version_follows_from_what_is_known(check):
    text = script("megatron", f"{EXPANDABLE} {MEGATRON}.grad_offload=True")
    severities = [
        check(text, f"--trainer={pin}").found("expandable-segments")[0]["severity"] for pin in ("verl", "verl==0.8.0")
    ]
    assert severities == ["warning", "error"]


def test_an_untested_release_is_named_once_and_its_keys_are_not_judged_by_anothers(check):
    text = "python -m verl.trainer.main_ppo trainer.nnode=2 +trainer.total_epochs=3 trainer.n_gpus_per_node=all\n" * 2
    tested, untested = (check(text, f"--trainer=verl=={version}") for version in ("0.9.1", "0.9.2"))
    about_keys = {"unknown-key", "key-exists", "bad-value"}
    assert about_keys <= set(tested.rules("error"))
    assert not about_keys & set(untested.rules("error", "warning", "note"))
    assert [
        ["not been tested" in remark["text"] for remark in result.data["remarks"]] for result in (tested, untested)
    ] == [
        [],
        [True],
    ]
    assert "Its keys are not checked" in untested.data["remarks"][0]["text"]


@pytest.mark.parametrize("trainer", TESTED)
def test_each_tested_release_has_a_table(trainer):
    assert tuple(map(str, tables.versions(trainer))) == TESTED[trainer]
    assert all(tables.unread(trainer, version, "megatron") for version in tables.versions(trainer))
