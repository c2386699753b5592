"""Launches in which every pair of features meets at least once, in each trainer's own words."""

import itertools
import random

from tests.support import RELEASE, TRAINER

SEED = 0
ACTOR, POLICY = "actor_rollout_ref.actor", "trainer.policy.megatron_config"
IS_LEGACY = TRAINER == "verl" and RELEASE.version.release < (0, 8)


def on_megatron(**settings):
    """Return overrides that give every role these Megatron settings."""
    sections = (f"{ACTOR}.megatron", "actor_rollout_ref.ref.megatron", "critic.megatron")
    sections = sections if TRAINER == "verl" else (POLICY, "trainer.ref.megatron_config")
    return [f"{section}.{key}={value}" for section in sections for key, value in settings.items()]


def under(section, *settings):
    """Return the settings, each with the section before it."""
    return [f"{section}.{setting}" for setting in settings]


def on_ranks(count):
    """Return overrides that put the job on this many ranks."""
    roles = under("trainer.placement", *(f"{role}_num_gpus_per_node={count}" for role in ("policy", "ref")))
    engines = f"generator.inference_engine.num_engines={count}"
    return [f"trainer.n_gpus_per_node={count}"] if TRAINER == "verl" else [*roles, engines]


VIRTUAL = {"virtual_pipeline_model_parallel_size": 2} if TRAINER == "verl" else {}  # SkyRL has none
LAYOUTS = {
    "dp": on_ranks(2),
    "tp_dp": [*on_ranks(4), *on_megatron(tensor_model_parallel_size=2)],
    "pp_dp": [*on_ranks(4), *on_megatron(pipeline_model_parallel_size=2, **VIRTUAL)],
    "cp": [*on_ranks(2), *on_megatron(context_parallel_size=2)],
}
EXPERTS = {"dense": [], "moe": on_megatron(expert_model_parallel_size=2, expert_tensor_parallel_size=1)}
VERL_BASE = [
    *("-m", "verl.trainer.main_ppo", "--config-name=ppo_megatron_trainer" if IS_LEGACY else "model_engine=megatron"),
    *("data.train_batch_size=32", "data.max_prompt_length=512", "data.max_response_length=512", "trainer.nnodes=1"),
    *under("actor_rollout_ref", "rollout.name=vllm", "rollout.n=4", "model.use_remove_padding=True"),
    *under("actor_rollout_ref", *(f"{role}.log_prob_micro_batch_size_per_gpu=2" for role in ("rollout", "ref"))),
    *under(ACTOR, "ppo_mini_batch_size=16", "ppo_micro_batch_size_per_gpu=2"),
    *("critic.ppo_micro_batch_size_per_gpu=2", *on_megatron(use_mbridge=True)),
]
VERL = {
    "layout": LAYOUTS,
    "loss": {
        "kl": under(ACTOR, "use_kl_loss=True"),
        "entropy": under(ACTOR, "entropy_coeff=0.01", "loss_agg_mode=seq-mean-token-sum"),
        "gspo": under(ACTOR, "policy_loss.loss_mode=gspo", "loss_agg_mode=seq-mean-token-mean"),
    },
    "batching": {"rows": [], "tokens": under(ACTOR, "use_dynamic_bsz=True", "ppo_max_token_len_per_gpu=2048")},
    "masked rows": {
        "unmasked": [],
        "masked": [
            "actor_rollout_ref.rollout.calculate_log_probs=True",
            *under("++algorithm.rollout_correction", "rollout_rs=seq_sum_k1", "rollout_rs_threshold='0.5_2.0'"),
        ],
    },
    "offload": {"resident": [], "offload": on_megatron(param_offload=True, optimizer_offload=True)},
    "critic": {"grpo": ["algorithm.adv_estimator=grpo"], "critic": ["algorithm.adv_estimator=gae"]},
    "experts": EXPERTS,
}
# It needs Megatron-Bridge, which the legacy workers are not tested with.
VERL_LORA = {"whole": [], "lora": ["actor_rollout_ref.model.lora.rank=8", *on_megatron(vanilla_mbridge=False)]}
SKYRL_BASE = [
    *("-m", "skyrl.train.entrypoints.main_base", "generator.n_samples_per_prompt=4"),
    "trainer.policy.model.path=Qwen/Qwen3-8B",  # any other setting of the model drops SkyRL's default for it
    *under("trainer", "strategy=megatron", "train_batch_size=32", "policy_mini_batch_size=16", "logger=console"),
    *under("trainer", "micro_train_batch_size_per_gpu=2", "micro_forward_batch_size_per_gpu=2"),
]
SKYRL = {  # its Megatron backend has no critic
    "layout": LAYOUTS,
    "loss": {
        "kl": under("trainer.algorithm", "use_kl_loss=true", "policy_loss_type=regular", "loss_reduction=token_mean"),
        "entropy": under("trainer.algorithm", "use_kl_loss=false", "use_entropy_loss=true"),
        "gspo": under(
            "trainer.algorithm", "use_kl_loss=false", "policy_loss_type=gspo", "loss_reduction=sequence_mean"
        ),
    },
    "batching": {"rows": [], "tokens": ["trainer.max_tokens_per_microbatch=3072"]},
    "masked rows": {"unmasked": [], "masked": ["generator.apply_overlong_filtering=true"]},
    "offload": {
        "resident": under("trainer.placement", "colocate_all=false", "colocate_policy_ref=false"),
        "offload": under("trainer.placement", "colocate_all=true"),
    },
    "adapters": {"whole": [], "lora": ["trainer.policy.model.lora.rank=8"]},
    "experts": EXPERTS,
}
if not IS_LEGACY:
    VERL["adapters"] = VERL_LORA
if TRAINER == "verl":
    PLAIN_LAUNCH = [
        *VERL_BASE,
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
    ]
    SAVES_EACH_STEP = ["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
    SAVES_ASYNC = f"{ACTOR}.checkpoint.async_save=True"
else:
    PLAIN_LAUNCH = [*SKYRL_BASE, *under("trainer.algorithm", "use_kl_loss=false", "policy_loss_type=regular")]
    SAVES_EACH_STEP = ["trainer.ckpt_interval=1", "trainer.max_ckpts_to_keep=1"]
    SAVES_ASYNC = f"{POLICY}.async_dist_ckpt_save=true"
RECOMPUTES = [
    f"++{ACTOR}.megatron.override_transformer_config.recompute_{setting}"
    for setting in ("granularity=full", "method=uniform", "num_layers=1")
    if TRAINER == "verl"  # it is SkyRL's default
]
FEATURES = list((SKYRL if TRAINER == "skyrl" else VERL).values())

# The Megatron-Bridge of verl's environment is older than its transformers, and loses the model's `rope_theta`.
EXPORTER = on_megatron(vanilla_mbridge=True) if TRAINER == "verl" else []


def with_engine(*settings):
    """Return a launch on one rank, whose rollout engine has these settings."""
    section = "actor_rollout_ref.rollout" if TRAINER == "verl" else "generator.inference_engine"
    return [*PLAIN_LAUNCH, *on_ranks(1), *EXPORTER, *under(section, *settings)]


def pairs_in(case):
    """Return every pair of features that a case has."""
    return set(itertools.combinations(case, 2))


def cases():
    """Yield cases until every pair of features has met, each time the one with most new pairs. The seed breaks ties."""
    every = list(itertools.product(*FEATURES))
    random.Random(SEED).shuffle(every)
    unseen = set().union(*map(pairs_in, every))
    while unseen:
        best = max(every, key=lambda case: len(pairs_in(case) & unseen))
        unseen -= pairs_in(best)
        yield best


def arguments(case):
    """Return Python's arguments for a case."""
    chosen = (word for feature, name in zip(FEATURES, case, strict=True) for word in feature[name])
    return [*(VERL_BASE if TRAINER == "verl" else SKYRL_BASE), *chosen]
