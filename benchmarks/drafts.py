"""Count the decode steps that `drafts` saves on a pretrained model's own text, in real vLLM.

Usage: drafts.py MODEL_FOLDER [TOKENS]

The folder is a download of HuggingFaceTB/SmolLM2-135M-Instruct, and the environment is verl-0.9.1+vllm. The model works
through 16 word problems, for up to 256 tokens each. Without drafts a sample takes one step for each token. With them it
takes one fewer for each accepted draft, which vLLM counts. This gives no time: on a CPU, drafts only cost.
"""

import random
import sys

from tests.harness import offline_vllm

TEMPERATURES, SAMPLES = (1.0, 0.6), 16
PROBLEMS = (
    "A shop has {} apples, sells {} of them, and then buys {} more. How many apples does it have now?",
    "A train travels {} km in the first hour, {} km in the second and {} km in the third. What is its mean speed?",
    "Solve for x: {}x + {} = {}.",
    "A box is {} cm long, {} cm wide and {} cm high. What are its volume and its surface area?",
)


def main(model, tokens="256"):
    engine = offline_vllm.start(
        model, with_drafts=True, max_model_len=400, max_num_seqs=SAMPLES, disable_log_stats=False
    )
    from vllm import SamplingParams

    numbers, counted = random.Random(0), 0
    texts = (PROBLEMS[index % 4].format(*numbers.sample(range(2, 60), 3)) for index in range(SAMPLES))
    chats = [[{"role": "user", "content": f"{text} Think step by step."}] for text in texts]
    for temperature in TEMPERATURES:
        done = engine.chat(chats, SamplingParams(temperature=temperature, max_tokens=int(tokens)), use_tqdm=False)
        generated = sum(len(request.outputs[0].token_ids) for request in done)
        total = next(metric.value for metric in engine.get_metrics() if metric.name.endswith("num_accepted_tokens"))
        accepted, counted = total - counted, total
        print(
            f"temperature {temperature}: {generated:,} tokens in {generated - accepted:,} steps of a sample, which is "
            f"{accepted / generated:.0%} fewer, or {generated / (generated - accepted):.2f} tokens a step",
            flush=True,
        )
    return int(not counted)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
