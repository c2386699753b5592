"""The Triton kernels, through Triton's interpreter, and compiled for an H100."""

import functools
import os

import pytest
import torch
import torch.distributed as dist

from rlpatch.ops import backend, logprob_entropy, plain
from rlpatch.tools.cli import self_checks
from rlpatch.tools.rehearsal.ranks import fork_ranks
from tests.harness import collectives
from tests.unit.ops.softmax_cases import assert_matches_float64, example, float64, run


def interpreted(work, ranks=1):
    """Run `work` in forked ranks, since Triton chooses its interpreter as it is imported."""

    def rank():
        os.environ["TRITON_INTERPRET"] = "1"
        return work()

    return fork_ranks(ranks, rank)


@pytest.mark.parametrize(
    ("shape", "width", "dtype", "temperature"),
    [
        ([3], 151_936, torch.float32, 0.7),
        ([2, 3], 4097, torch.float16, torch.linspace(0.5, 2, 6).view(2, 3)),
        ([4], 5, torch.bfloat16, 1.0),
        ([0], 5, torch.float32, 1.0),
    ],
)
def test_the_kernels_match_float64(shape, width, dtype, temperature):
    def work():
        logits, labels = example(shape, width, dtype, masked=True)
        assert backend.refusal(logits.device) is None
        plain.statistics = plain.gradient = None  # so nothing falls back
        assert_matches_float64(logits, labels, temperature)
        return True

    assert interpreted(work) == [True]


def test_a_sliced_batch_and_a_nan():
    logits, labels = example([2, 4], 30)
    logits[1, 3, 7] = torch.nan
    (ours,) = interpreted(lambda: run(lambda x: logprob_entropy(x[:, 1:], labels[:, 1:]), logits))
    expected = run(lambda x: float64(x[:, 1:], labels[:, 1:]), logits)
    torch.testing.assert_close(ours[:2], expected[:2], check_dtype=False, equal_nan=True)
    torch.testing.assert_close(ours[2][0], expected[2][0])
    assert ours[2][1, 3].isnan().all()


def test_a_row_that_starts_beyond_two_to_the_31_elements():
    def work():
        logits, labels = example([3], 64, torch.float16)
        # 4 GiB of address space, of which only three pages are ever touched.
        far = torch.empty(2**31 + 64, dtype=torch.float16).as_strided((3, 64), (2**30, 1)).copy_(logits)
        return logprob_entropy(far, labels), float64(logits, labels), backend.choice.refusal

    ((ours, exact, refusal),) = interpreted(work)
    assert refusal is None
    torch.testing.assert_close(ours, exact, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_recorded_division_rounds_as_the_real_one(dtype):
    def work():
        from rlpatch.ops import deferred  # it imports Triton

        logits, labels = example([3], 5000, dtype)
        assert backend.refusal(logits.device) is None
        plain.statistics = None
        lazy = deferred.defer(logits.clone(), pytest.fail).div_(0.7)
        return [tuple(deferred.softmax_stats(tensor, labels)) for tensor in (lazy, logits.div_(0.7))]

    ((lazy, real),) = interpreted(work)
    torch.testing.assert_close(lazy, real, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("wrong", "forward pass is off"), ("raises", "TypeError"), ("statistics", "TypeError"), ("gradient", "TypeError")],
    ids=["wrong", "raises", "lost before forward", "lost before backward"],
)
def test_a_rank_whose_kernel_is_bad_falls_back_alone_with_the_same_collectives(fault, reason):
    logits, labels = example([5], 64)

    def work():
        collectives.record()
        dist.init_process_group("gloo")
        kernels, broken = backend._kernels(), functools.partial(divmod, 1)
        if dist.get_rank() == 1 and fault in ("wrong", "raises"):
            kernels.statistics = broken if fault == "raises" else lambda x, *rest: plain.statistics(x * 1.01, *rest)
        elif dist.get_rank() == 1:
            assert backend.refusal(logits.device) is None
            setattr(kernels, fault, broken)
        shard = logits.chunk(2, -1)[dist.get_rank()].contiguous()
        results = run(lambda x: logprob_entropy(x, labels, group=dist.group.WORLD), shard)
        return *results, backend.choice.refusal, collectives.sequences()

    log_probs, entropies, gradients, reasons, made = zip(*interpreted(work, ranks=2), strict=True)
    for ours in zip(log_probs, entropies, strict=True):
        expected = run(lambda x: float64(x, labels), logits)
        torch.testing.assert_close((*ours, torch.cat(gradients, -1)), expected, check_dtype=False)
    assert reasons[0] is None
    assert reason in reasons[1]
    assert collectives.mismatches(made) == []


def test_the_number_of_rows_never_makes_triton_compile_again():
    def work():
        from triton.backends.compiler import GPUTarget
        from triton.compiler import make_backend
        from triton.runtime.jit import create_function_from_signature

        from rlpatch.ops import triton_kernels

        class Keys:
            """In place of a kernel: what Triton would look its compiled form up by."""

            def __init__(self, kernel):
                target = make_backend(GPUTarget("cuda", 90, 32))
                self.bind, self.seen = create_function_from_signature(kernel.signature, kernel.params, target), set()

            def __getitem__(self, _):
                return lambda *args, **kwargs: self.seen.add(str(self.bind(*args, **kwargs)[1]))

        names = ("statistics_kernel", "gradient_kernel")
        vars(triton_kernels).update({name: Keys(getattr(triton_kernels, name)) for name in names})
        backend.refusal = lambda _: None
        for rows in (1, 7, 16, 32):
            logits, labels = example([3, rows + 1], 64)
            run(lambda x: logprob_entropy(x[:, 1:], labels[:, 1:], 0.7), logits)  # noqa: B023
        return [len(getattr(triton_kernels, name).seen) for name in names]

    assert fork_ranks(1, work) == [[1, 1]]


@pytest.mark.parametrize("division", [0, 1, 2], ids=["undivided", "divided", "multiplied"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("name", ["statistics_kernel", "gradient_kernel"])
def test_the_kernels_compile_for_sm_90(name, dtype, division, tmp_path):
    def work():
        os.environ["TRITON_CACHE_DIR"] = str(tmp_path)
        import triton
        from triton.backends.compiler import GPUTarget

        from rlpatch.ops import triton_kernels

        kernel = getattr(triton_kernels, name)
        pointers = {"logits": f"*{dtype}", "divisors": "*fp32", "terms": "*fp32", "labels": "*i64"}
        constants = {"block": triton_kernels.BLOCK, "division": division, "rounds": division > 0 and dtype != "fp32"}
        pointers |= dict.fromkeys(constants, "constexpr")
        pointers["out"] = f"*{dtype}" if name == "gradient_kernel" else "*fp32"
        signature = {argument: pointers.get(argument, "i32") for argument in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": triton_kernels.WARPS})
        return {stage: compiled.asm[stage] for stage in ("ttir", "ptx", "cubin")}

    (built,) = fork_ranks(1, work)
    assert ".target sm_90" in built["ptx"]
    assert built["cubin"].startswith(b"\x7fELF")
    row_offsets = [line for line in built["ttir"].splitlines() if "arith.muli %row" in line]
    assert row_offsets
    assert all(": i64" in line for line in row_offsets)


def test_doctor_passes_a_good_kernel_and_fails_a_wrong_one():
    def check(wrong):
        if wrong:
            backend._kernels().gradient = lambda *_: None
        return self_checks._kernel(torch.device("cpu"))

    assert interpreted(lambda: check(False))[0].result == "passed"
    (verdict,) = interpreted(lambda: check(True))
    assert verdict.result == "failed"
    assert "backward pass is off" in verdict.detail
