"""The few settings that a diagnosis needs, from the config or the command line that a log shows."""

import re

_NAMES = (
    *("n", "n_samples_per_prompt", "train_batch_size", "ppo_mini_batch_size", "policy_mini_batch_size"),
    *("trainer_mode", "use_kl_loss", "use_kl_in_reward", "entropy_coeff", "use_dynamic_bsz", "adv_estimator"),
    *("strategy", "model_engine", "param_offload", "optimizer_offload"),
    *("test_freq", "save_freq", "eval_interval", "ckpt_interval"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "recompute_granularity"),
    *("ppo_max_token_len_per_gpu", "ppo_micro_batch_size_per_gpu"),
    *("max_tokens_per_microbatch", "micro_train_batch_size_per_gpu"),
)
_SETTING = re.compile(rf"(?:(?<=[.' ])|^)({'|'.join(_NAMES)})(=|'?: )'?([\w.-]{{1,30}})", re.MULTILINE)
_OTHER_ROLES = re.compile(r"(val_kwargs|critic|ref|reward_model|kwargs)\.$")
_FILTER = re.compile(
    r"filter_groups(\.enable=|': \{[^{}]{0,400}'enable': )true"
    r"|dynamic_sampling(\.type=|:\s[^{}]{0,200}type: )(filter|replace)",
    re.IGNORECASE,
)
MOST_READ = 2 << 20  # characters, from the start of a log


class PrintedSettings:
    """Collects settings into `values`, by the last part of their keys."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self._left = MOST_READ

    def feed(self, text: str) -> None:
        """Read the settings in these lines.

        An override on the command line wins. In a printed config the first value wins, since the policy's comes first.
        """
        text, self._left = text[: self._left], max(self._left - len(text), 0)
        for match in _SETTING.finditer(text):
            name, separator, value = match.groups()
            before = text[max(match.start() - 20, 0) : match.start()]
            if name == "n" and not before.endswith(("rollout.", "'")):
                continue
            if name.endswith("_parallel_size") and before.endswith("rollout."):
                continue
            if separator != "=":
                self.values.setdefault(name, value)
            elif (before.endswith(".") and not _OTHER_ROLES.search(before)) or name == "model_engine":
                self.values[name] = value
        if _FILTER.search(text):
            self.values["filters_groups"] = "true"
        if "ppo_megatron_trainer" in text:
            self.values.setdefault("strategy", "megatron")
