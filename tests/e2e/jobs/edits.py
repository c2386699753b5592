"""Edits that teams make to their trainers, and the shortcuts that each must leave. Some follow public forks."""

import textwrap
from dataclasses import dataclass, field

from tests.e2e.jobs.matrix import ACTOR, under
from tests.support import TRAINER

EVERYTHING = frozenset({"balance", "pack", "backward", "old log-probs", "prefix", "head"})
WHOLE_MICRO_BATCHES = EVERYTHING - {"pack", "backward"}
NOTHING = frozenset()


@dataclass(frozen=True)
class Lines:
    """Lines to add to a copy of the trainer, after or before the last line that has a given text."""

    file: str
    anchor: str
    text: str
    before: bool = False

    def add_to(self, root):
        """Insert the lines into the trainer's copy under `root`."""
        lines = (root / self.file).read_text().splitlines(keepends=True)
        at = max(number for number, line in enumerate(lines) if self.anchor in line)
        indent = lines[at].removesuffix(lines[at].lstrip())
        lines.insert(at + (not self.before), textwrap.indent(textwrap.dedent(self.text) + "\n", indent))
        (root / self.file).write_text("".join(lines))


@dataclass(frozen=True)
class Edit:
    """A change to a trainer, and the shortcuts that rlpatch must still take with it."""

    keeps: frozenset
    lines: list = field(default_factory=list)
    settings: list = field(default_factory=list)
    main: str = ""  # an entry point of its own
    names: str = ""  # in the status of a patch that has lost a shortcut


def by_trainer(verl, skyrl):
    """Return the value for the trainer under test."""
    return verl if TRAINER == "verl" else skyrl


WRAPPER = "skyrl/backends/skyrl_train/workers/megatron/megatron_model_wrapper.py"
LOSS_NAME = by_trainer("ppo_loss", "loss_func")
OLD_LOOP = by_trainer(["trainer.use_v1=False"], [])
MISMATCH = by_trainer(["actor_rollout_ref.rollout.calculate_log_probs=True"], ["generator.sampling_params.logprobs=1"])
# Both trainers' variables under one set of names, so that an edit is written once.
VERL_LOSS = """
new, old, mask, logged, loss = log_prob, old_log_prob, response_mask, metrics, policy_loss
every_token = sum(row[:-1].sum() for row in model_output["log_probs"].unbind())
per_token = config.global_batch_info["dp_size"] / config.global_batch_info["batch_num_tokens"]
"""
SKYRL_LOSS = """
new, old, mask, logged = action_log_probs, old_action_log_probs, loss_mask.bool(), loss_metrics
every_token = (token_logprobs * data["attention_mask"][:, 1:]).sum()
per_token = grad_sum_correction_factor / 1000
"""


def in_loss(text):
    """Return an edit that puts the code in the policy loss."""
    text = textwrap.dedent(text)
    if TRAINER == "verl":
        return [
            Lines("verl/workers/utils/losses.py", "policy_loss = pg_loss", f"{VERL_LOSS}{text}\npolicy_loss = loss")
        ]
    return [Lines(WRAPPER, "unscaled_loss = loss / grad_sum", SKYRL_LOSS + text, before=True)]


def before_update(text):
    """Return an edit of the training loop, where `samples` is the batch and `logged` the step's metrics."""
    text = textwrap.dedent(text)
    if TRAINER == "verl":
        text = text.replace("samples[", "batch.batch[").replace("logged[", "metrics[")
        return [Lines("verl/trainer/ppo/ray_trainer.py", "= self._update_actor(batch)", text, before=True)]
    text = text.replace("samples[", "training_input[").replace("logged[", "self.all_metrics[")
    text = text.replace('"old_log_probs"', '"action_log_probs"')
    return [Lines("skyrl/train/trainer.py", "status = self.train_critic_and_policy(", text, before=True)]


def in_model(text):
    """Return an edit at the top level of a module that every worker imports."""
    file = by_trainer("verl/workers/engine/megatron/transformer_impl.py", WRAPPER)
    return [Lines(file, by_trainer("logger = logging.getLogger(", "class MegatronModelWrapper"), text, before=True)]


HOOK = """
    def penalise(module, inputs, output):
        if (hidden := output[0]).requires_grad:
            hidden.register_hook(lambda gradient, pull=1e-4 * hidden.detach(): gradient + pull)

    from megatron.core.transformer.mlp import MLP

    def build_with_hook(self, *args, build=MLP.__init__, **kwargs):
        build(self, *args, **kwargs)
        self.register_forward_hook(penalise)

    MLP.__init__ = build_with_hook
"""
READ_LOGITS = """
    with torch.no_grad():
        spread = float(logits.log_softmax(-1).exp().square().mean())
"""
READS_LOGITS = by_trainer(
    Lines("verl/workers/engine/megatron/transformer_impl.py", "assert logits.shape[:2] == label", READ_LOGITS),
    Lines(WRAPPER, "action_log_probs = token_logprobs[:, -num_actions:]", READ_LOGITS),
)
OWN_WORKER_LOSS = """
    def weighted_reinforce(model_output, data, dp_group=None):
        from verl.workers.utils.padding import no_padding_2_padding

        new = no_padding_2_padding(model_output["log_probs"], data)
        samples = data.select("response_mask", "old_log_probs", "advantages").to_padded_tensor()
        gains = (new - samples["old_log_probs"]).exp() * samples["advantages"] * samples["response_mask"]
        return -gains.sum() / data["batch_num_tokens"] * data["dp_size"], {"gain": gains.max().item()}

    self.loss_fn = weighted_reinforce
"""
OWN_POLICY_LOSS = """
    def current_loss_fn(new, old, advantages, loss_mask, **_):
        gains = (new - old).exp() * advantages * loss_mask
        return -gains.sum(), {"gain": gains.max().item()}
"""
MASKS_SAMPLES = """
    for name in set(samples["KEYS"]) & {"response_mask", "loss_mask"}:
        samples[name][torch.arange(len(samples[name])) % 4 > 0] = 0
""".replace('samples["KEYS"]', by_trainer("batch.batch.keys()", '["loss_mask"]'))
DISTILS = """
    import sys

    import ray
    from skyrl.train import config, trainer, utils
    from skyrl.train.entrypoints import main_base


    class Distilling(trainer.RayPPOTrainer):
        def apply_reward_kl_penalty(self, data):
            gain = data["base_action_log_probs"] - data["action_log_probs"]
            data["rewards"] = data["rewards"] + data["loss_mask"] * gain
            return data


    class Experiment(main_base.BasePPOExp):
        def get_trainer(self, *args, **kwargs):
            return Distilling(*args, **kwargs)


    settings = config.SkyRLTrainConfig.from_cli_overrides(sys.argv[1:])
    main_base.validate_cfg(settings)
    utils.initialize_ray(settings)
    ray.get(ray.remote(lambda: Experiment(settings).run()).remote())
"""
UNWEIGHTED_KL = by_trainer(
    under(ACTOR, "use_kl_loss=True", "kl_loss_coef=0"), under("trainer.algorithm", "use_kl_loss=true", "kl_loss_coef=0")
)
EDITS = {
    "a loss of its own": Edit(
        EVERYTHING,
        [
            by_trainer(
                Lines("verl/workers/engine_workers.py", "        self.loss_fn = loss_fn", OWN_WORKER_LOSS),
                Lines(WRAPPER, "def loss_func(logits, *, data", OWN_POLICY_LOSS, before=True),
            )
        ],
    ),
    "a language-model term on every token": Edit(
        EVERYTHING - {"backward", "head"}, in_loss("loss = loss - 0.1 * every_token * per_token"), names=LOSS_NAME
    ),
    "a hook that adds a loss": Edit(NOTHING, in_model(HOOK), names="penalise"),
    "code that reads the logits": Edit(
        by_trainer(EVERYTHING - {"head"}, frozenset({"balance", "prefix"})), [READS_LOGITS], names="logits"
    ),
    "most samples masked": Edit(EVERYTHING - {"old log-probs"}, before_update(MASKS_SAMPLES), [*OLD_LOOP, *MISMATCH]),
    "mismatch metrics": Edit(EVERYTHING, settings=MISMATCH),
    "a KL term without weight": Edit(EVERYTHING, settings=UNWEIGHTED_KL),
    # VAPO's term for correct answers, with a denominator from the micro-batch.
    "likelihood of the good samples": Edit(
        WHOLE_MICRO_BATCHES,
        in_loss("good = mask & (advantages > 0)\nloss = loss - 0.01 * (new * good).sum() / good.sum().clamp(min=1)"),
        names=LOSS_NAME,
    ),
    # As in "Beyond the 80/20 Rule", by surprise in place of entropy.
    "only the most surprising tokens": Edit(
        WHOLE_MICRO_BATCHES,
        in_loss("""
            rare = mask & (new.detach() <= new.detach()[mask].median()) if mask.any() else mask
            loss = loss - (advantages * new * rare).sum() * per_token
        """),
        names=LOSS_NAME,
    ),
    # Skywork-OR1 moves its entropy coefficient after every micro-batch.
    "an adaptive coefficient": Edit(
        NOTHING,
        in_loss("""
            global weight
            weight = globals().get("weight", 0.0) + 0.01
            loss, logged["weight"] = loss + weight * (new * mask).sum() * per_token, weight
        """),
        names="keeps state",
    ),
    "a dump from the loss": Edit(
        NOTHING,
        in_loss("""
            with open(f"lengths-{torch.distributed.get_rank()}", "a") as dump:
                dump.write(f"{mask.sum(-1).tolist()}\\n")
                logged["dumped"] = float(dump.tell())
        """),
        names="writes to a file",
    ),
    # REINFORCE++ whitens across the DP ranks.
    "a collective in the loss": Edit(
        NOTHING,
        in_loss("""
            total = advantages.abs().sum()
            torch.distributed.all_reduce(total)
            loss = loss / (1 + total)
        """),
        names="makes a collective",
    ),
    "metrics of its own in the loss": Edit(
        EVERYTHING,
        in_loss("""
            ratios = (new.detach() - old).exp() * mask
            logged["ratio_max"], logged["samples"] = ratios.max().item(), len(new)
            logged["lowest"] = (new * mask).min().item()
        """),
    ),
    # SAPO's soft gate, as one more term.
    "a new policy term": Edit(
        EVERYTHING,
        in_loss("loss = loss - (torch.sigmoid((new - old).exp() - 1) * advantages * mask).sum() * per_token"),
    ),
    # Lopti weighs each token by its old probability.
    "advantages weighed by old log-probs": Edit(
        EVERYTHING - {"old log-probs"},
        before_update('samples["advantages"] = samples["advantages"] * (0.7 + 30 * samples["old_log_probs"].exp())'),
        OLD_LOOP,
        names=by_trainer("RayPPOTrainer.fit", "RayPPOTrainer.train"),
    ),
    "perplexity in the log": Edit(
        EVERYTHING - {"old log-probs"},
        before_update(
            'logged["own/log_prob"] = (samples["old_log_probs"] * samples["response_mask"]).sum(-1).min().item()'
        ),
        OLD_LOOP,
        names=by_trainer("RayPPOTrainer.fit", "RayPPOTrainer.train"),
    ),
    "only more logging": Edit(
        EVERYTHING, before_update('logged["own/longest"] = samples["response_mask"].sum(-1).max().item()'), OLD_LOOP
    ),
    # DAPO's penalty for long answers.
    "only another reward": Edit(
        EVERYTHING,
        [
            by_trainer(
                Lines(
                    "verl/trainer/ppo/ray_trainer.py",
                    'batch.batch["token_level_scores"] = reward_tensor',
                    'reward_tensor = reward_tensor * (batch.batch["response_mask"].sum(-1, keepdim=True) < 400)',
                    before=True,
                ),
                Lines(
                    "skyrl/train/trainer.py",
                    "training_input = self.compute_advantages_and_returns(",
                    'training_input["rewards"] = training_input["rewards"] * 2',
                    before=True,
                ),
            )
        ],
        OLD_LOOP,
    ),
} | by_trainer(
    {
        "advantages shaped by entropy": Edit(
            EVERYTHING - {"old log-probs"},
            before_update('samples["advantages"] = samples["advantages"] * (entropys >= entropys.median())'),
            OLD_LOOP,
            names="RayPPOTrainer.fit",
        )
    },
    {
        "off-policy correction": Edit(
            EVERYTHING,
            settings=[
                *MISMATCH,
                *under(
                    "trainer.algorithm.off_policy_correction", "tis_ratio_type=token", "sequence_mask_metric=geometric"
                ),
            ],
        ),
        "a KL reward of its own": Edit(
            EVERYTHING - {"old log-probs"},
            settings=under("trainer.algorithm", "use_kl_in_reward=true", "kl_loss_coef=0"),
            main=DISTILS,
        ),
    },
)
