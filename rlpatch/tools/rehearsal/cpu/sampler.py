"""The rollout engine: a transformers model that samples one token at a time."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.shrink.architecture import text_part
from rlpatch.tools.rehearsal.shrink.model import config_and_class

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SAMPLES_AT_ONCE = 4  # samples for one prompt
Sample = tuple[list[int], list[float]]


class Sampler:
    """Samples repeatably: the n-th response to a prompt is the same in whatever order requests arrive."""

    def __init__(self, model_folder: str, replica: int = 0) -> None:
        self._first_sample = replica * 1000  # a group that is spread over replicas must not get one response from all
        self._folder = Path(model_folder)
        self._shape = text_part(json.loads((self._folder / "config.json").read_text()))
        self.end = int(torch.tensor(self._shape["eos_token_id"]).flatten()[0])
        self._caches = "linear_key_head_dim" not in self._shape  # the delta rule's substitute keeps no state
        self._weights: dict[str, torch.Tensor] = {}
        self._model: PreTrainedModel | None = None
        self._samples_drawn: Counter[tuple[int, ...]] = Counter()
        self._drawn_ahead: dict[tuple[int, ...], list[Sample]] = {}

    def load(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Take exported weights, and discard the responses that were drawn ahead with the old ones."""
        self._weights, self._model, self._drawn_ahead = {**self._weights, **weights}, None, {}

    def _loaded(self) -> "PreTrainedModel":
        """Return the model with the latest weights. It is loaded afresh, so that transformers converts their names."""
        if self._model is None:
            saved = {
                name: tensor for file in self._folder.glob("*.safetensors") for name, tensor in load_file(file).items()
            }
            if any("lora_" in name for name in self._weights):
                journal.left_out("The rollout engine samples from the base model, without the LoRA adapters.")
            config, model_class = config_and_class(self._folder)
            exported = {name: tensor for name, tensor in self._weights.items() if name in saved}
            if misshapen := [name for name, tensor in exported.items() if tensor.shape != saved[name].shape]:
                journal.left_out(
                    f"The rollout engine skips {misshapen[0]} and its like, whose exports have a wrong shape."
                )
            weights = saved | {name: tensor for name, tensor in exported.items() if name not in misshapen}
            self._model = model_class.from_pretrained(None, config=config, state_dict=weights).float().eval()
        return self._model

    def sample(self, prompt: Sequence[int], most_tokens: int, temperature: float) -> Sample:
        """Return the tokens and log-probs of the next response to this prompt."""
        key = tuple(prompt)
        if not self._drawn_ahead.get(key):
            first = self._first_sample + self._samples_drawn[key]
            seeds = [zlib.crc32(repr((key, first + index)).encode()) for index in range(SAMPLES_AT_ONCE)]
            self._drawn_ahead[key] = self._as_in_stock(prompt, seeds, most_tokens, temperature)
        self._samples_drawn[key] += 1
        return self._drawn_ahead[key].pop(0)

    def _as_in_stock(self, prompt: Sequence[int], seeds: list[int], most: int, temperature: float) -> list[Sample]:
        """Return one response for each seed. A rehearsal's patched run reads those that the stock run saved."""
        if not plan.is_rehearsing():
            return list(self._draw(prompt, seeds, [most + 1] * len(seeds), most, temperature))
        file = plan.current().shared / f"samples-{seeds[0]}-{most}-{temperature}.json"
        if not (plan.current().patched and file.exists()):
            # As in a real job, most responses are short and a few run to the limit.
            ends = [2 + int(1.1 * most * (seed % 1000 / 1000) ** 2) for seed in seeds]
            drawn = file.with_suffix(f".{os.getpid()}")  # several ranks may draw the same samples
            drawn.write_text(json.dumps(self._draw(prompt, seeds, ends, most, temperature)))
            drawn.replace(file)
        return [(tokens, log_probs) for tokens, log_probs in json.loads(file.read_text())]

    @torch.no_grad()
    def _draw(
        self, prompt: Sequence[int], seeds: list[int], ends: list[int], most: int, temperature: float
    ) -> list[Sample]:
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        samples: list[Sample] = [([], []) for _ in seeds]
        cache, unseen = None, torch.tensor([list(prompt)] * len(seeds))
        for length in range(1, min(most, max(ends)) + 1):
            output = self._loaded()(unseen, past_key_values=cache, use_cache=self._caches)
            all_log_probs = (output.logits[:, -1] / (temperature or 1.0)).log_softmax(-1)
            all_probs = all_log_probs.exp().index_fill(-1, self._vision_token_ids(), 0)
            for (tokens, log_probs), step_log_probs, probs, generator, end in zip(
                samples, all_log_probs, all_probs, generators, ends, strict=True
            ):
                if self.end not in tokens[-1:]:
                    drawn = torch.multinomial(probs, 1, generator=generator) if temperature else probs.argmax()
                    tokens.append(self.end if length == end else int(drawn))
                    log_probs.append(float(step_log_probs[tokens[-1]]))
            cache, latest = output.get("past_key_values"), torch.tensor([tokens[-1:] for tokens, _ in samples])
            unseen = torch.cat([unseen, latest], 1) if cache is None else latest
        return samples

    def _vision_token_ids(self) -> torch.Tensor:
        """Return the tokens that stand for an image, which a random model must not write."""
        settings = vars(self._loaded().config)
        candidates = [value for name, value in settings.items() if name.startswith(("image_", "video_", "vision_"))]
        return torch.tensor([value for value in candidates if isinstance(value, int)], dtype=torch.long)

    @torch.no_grad()
    def top(self, tokens: Sequence[int], count: int) -> tuple[list[list[int]], list[list[float]]]:
        """Return the `count` likeliest next tokens at each position, and their log-probs. With 0, the actual one."""
        ids = torch.tensor(tokens)
        log_probs = self._loaded()(ids[None]).logits[0].log_softmax(-1)
        chosen = log_probs.topk(count).indices if count else ids.roll(-1)[:, None]
        return chosen.tolist(), log_probs.gather(-1, chosen).tolist()

    def routes(self, tokens: Sequence[int]) -> Any:
        """Return experts as [token, layer, choice], for router replay. Any will do, as the trainer follows them."""
        experts = next(filter(None, map(self._shape.get, ("n_routed_experts", "num_experts", "num_local_experts"))))
        layers, choices = self._shape["num_hidden_layers"], self._shape["num_experts_per_tok"]
        first = torch.tensor(tokens[:-1])[:, None, None] + torch.arange(layers)[:, None]
        return ((first + torch.arange(choices)) % experts).numpy()
