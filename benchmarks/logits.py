"""Log-probs and entropy, forward and backward: rlpatch beside verl's own functions, and beside Liger on a GPU.

Usage: scripts/environments.py verl-0.9.1 python benchmarks/logits.py [ROWS]

The times are CPU time on one thread, for 512 tokens of 151,936 logits. Memory is the allocator's peak beyond the
logits, as a multiple of them. The error is the worst against float64. The FSDP figure is of verl's plain-torch path; a
real job has flash-attn's cross-entropy, so that figure overstates what FSDP jobs gain.
"""

import importlib.util
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

from rlpatch.ops import logprob_entropy
from rlpatch.ops.benchmark import VOCABULARY, liger, measure

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def verl_megatron():
    from megatron.core import parallel_state
    from verl.workers.engine.megatron.transformer_impl import MegatronEngineWithLMHead

    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    engine = SimpleNamespace(engine_config=SimpleNamespace(entropy_from_logits_with_chunking=False))
    options = dict.fromkeys(("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only", "batch"))
    options |= {"calculate_entropy": True, "logits_processor_func": None, "data_format": "thd"}

    def score(logits, labels):
        ones = torch.ones(labels.shape, device=DEVICE)
        result = MegatronEngineWithLMHead._lm_head_logits_processor(engine, logits, labels, ones, **options)
        return result["log_probs"], result["entropy"]

    return score


def verl_fsdp():
    """As `prepare_model_outputs` calls them at temperature 1, where it skips the division."""
    from verl.utils import torch_functional

    entropy = torch.compile(torch_functional.entropy_from_logits, dynamic=True)

    def score(logits, labels):
        logits = logits.squeeze(0)
        spread = entropy(logits)
        return torch_functional.logprobs_from_logits(logits, labels[0], inplace_backward=False), spread

    return score


def main(rows):
    paths = {"verl Megatron": verl_megatron(), "verl FSDP, compiled": verl_fsdp(), "rlpatch": logprob_entropy}
    if DEVICE.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        paths["Liger (loss only)"] = liger
    print(f"{rows} x {VOCABULARY:,} on {DEVICE}, with {torch.get_num_threads()} threads")
    missed = False
    for dtype in (torch.bfloat16, torch.float32):
        results = measure(paths, rows, dtype, DEVICE)
        for name, result in results.items():
            print(f"{dtype!s:15} {name:20} {result}")
        ours, quickest = results["rlpatch"], min(result.seconds for name, result in results.items() if "verl" in name)
        missed |= ours.extra > 0.1 or not ours.error <= 1e-5 or 2 * ours.seconds > quickest
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 512))
