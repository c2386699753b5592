"""The rollout engine: a transformers model that samples one token at a time."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from transformers import AutoConfig, AutoModelForCausalLM


class Sampler:
    """Repeatable: the n-th sample for a prompt is the same whatever order requests arrive in."""

    def __init__(self, model_folder: str) -> None:
        # Random weights, so that nothing is learned unless weight sync works.
        self._model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_folder)).float().eval()
        self._samples_drawn: Counter[tuple[int, ...]] = Counter()

    def load(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._model.load_state_dict(weights)

    def sample(self, prompt: Sequence[int], most_tokens: int, temperature: float) -> tuple[list[int], list[float]]:
        self._samples_drawn[tuple(prompt)] += 1
        seed = zlib.crc32(repr((list(prompt), self._samples_drawn[tuple(prompt)])).encode())
        generator = torch.Generator().manual_seed(seed)
        tokens: list[int] = []
        log_probs: list[float] = []
        cache, unseen = None, list(prompt)
        with torch.no_grad():
            while len(tokens) < most_tokens and self._model.config.eos_token_id not in tokens[-1:]:
                output = self._model(torch.tensor([unseen]), past_key_values=cache, use_cache=True)
                scores = (output.logits[0, -1] / (temperature or 1.0)).log_softmax(-1)
                token = int(torch.multinomial(scores.exp(), 1, generator=generator) if temperature else scores.argmax())
                tokens.append(token)
                log_probs.append(float(scores[token]))
                cache, unseen = output.past_key_values, [token]
        return tokens, log_probs
