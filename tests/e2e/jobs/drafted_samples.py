"""Sample short responses from real vLLM, and print as JSON how far they are from the model's exact distribution.

Usage: python -m tests.e2e.jobs.drafted_samples FOLDER stock|drafts

The model has four tokens, so every response can be enumerated. The prompt has every pair of them, so vLLM always finds
a draft. With drafts, it samples once more while every draft is accepted, which must show.
"""

import itertools
import json
import sys
from collections import Counter

from tests.harness import offline_vllm

TOKENS, LENGTH, SAMPLES, TEMPERATURE = 4, 3, 1200, 0.7
PROMPT = [token for pair in itertools.product(range(TOKENS), repeat=2) for token in pair]


def write_model(folder):
    """Save a random model, and return each response's log-probs by plain transformers."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model("llama", vocab_size=TOKENS, initializer_range=0.08, **sizes, **no_tokens)
    model = AutoModelForCausalLM.from_config(config).float()
    model.save_pretrained(folder)
    responses = torch.tensor(list(itertools.product(range(TOKENS), repeat=LENGTH)))
    with torch.no_grad():
        logits = model(torch.cat([torch.tensor(PROMPT).expand(len(responses), -1), responses], 1)).logits
    log_probs = (logits[:, len(PROMPT) - 1 : -1] / TEMPERATURE).log_softmax(-1).gather(-1, responses[..., None])
    return dict(zip(map(tuple, responses.tolist()), log_probs[..., 0], strict=True))


def compare(engine, exact, samples):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=TEMPERATURE, max_tokens=LENGTH, logprobs=0, detokenize=False)
    done = engine.generate([{"prompt_token_ids": PROMPT}] * samples, sampling, use_tqdm=False)
    responses = [request.outputs[0] for request in done]
    seen = Counter(tuple(response.token_ids) for response in responses)
    expected = {tokens: samples * float(log_probs.sum().exp()) for tokens, log_probs in exact.items()}
    counts = {metric.name: getattr(metric, "value", 0) for metric in engine.get_metrics()}
    return {
        "chi_square": sum((seen[tokens] - count) ** 2 / count for tokens, count in expected.items()),
        "degrees_of_freedom": len(exact) - 1,
        "log_prob_gap": max(
            abs(reported[token].logprob - float(log_prob))
            for response in responses
            for token, reported, log_prob in zip(
                response.token_ids, response.logprobs, exact[tuple(response.token_ids)], strict=True
            )
        ),
        "drafted": counts.get("vllm:spec_decode_num_draft_tokens", 0),
        "accepted": counts.get("vllm:spec_decode_num_accepted_tokens", 0),
    }


def main(folder, way):
    offline_vllm.install()
    exact = write_model(folder)
    settings = {"skip_tokenizer_init": True, "max_model_len": 64, "max_num_seqs": 48, "disable_log_stats": False}
    engine = offline_vllm.start(folder, with_drafts=way == "drafts", **settings)
    result = {way: compare(engine, exact, SAMPLES)}
    if way == "drafts":
        sampler = sys.modules["vllm.v1.sample.rejection_sampler"]
        draw = sampler.generate_uniform_probs
        sampler.generate_uniform_probs = lambda *args, **kwargs: 0 * draw(*args, **kwargs)
        result["every draft accepted"] = compare(engine, exact, SAMPLES // 4)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
