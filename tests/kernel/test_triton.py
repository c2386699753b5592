"""The Triton kernels, through Triton's interpreter, and compiled for an H100."""

import functools
import os

import pytest
import torch
import torch.distributed as dist

from rlpatch.cli import self_checks
from rlpatch.ops import backend, logprob_entropy, plain
from rlpatch.rehearsal.ranks import fork_ranks
from tests.unit.softmax_cases import assert_matches_float64, example, float64, run


def interpreted(work, ranks=1):
    """In a fork, since Triton chooses its interpreter as it is imported."""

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
        assert backend.for_logits(logits, None).__name__.endswith("triton_kernels"), backend.choice.refusal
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


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_all_ranks_fall_back_when_one_ranks_kernel_is_bad(fault):
    logits, labels = example([5], 64)

    def work():
        dist.init_process_group("gloo")
        kernels = backend._kernels()
        if dist.get_rank() == 1:
            wrong = lambda x, scale, out: plain.statistics(x * 1.01, scale, out)  # noqa: E731
            kernels.statistics = wrong if fault == "wrong" else functools.partial(divmod, 1)
        mine = logits.chunk(2, -1)[dist.get_rank()]
        result = logprob_entropy(mine, labels, group=dist.group.WORLD)
        return result, backend.for_logits(mine, None) is plain, backend.choice.refusal

    results, fell_back, reasons = zip(*interpreted(work, ranks=2), strict=True)
    torch.testing.assert_close(results, (float64(logits, labels),) * 2, check_dtype=False)
    assert fell_back == (True, True)
    assert reasons[0] == "another rank cannot use the kernel"
    assert ("forward pass is off" if fault == "wrong" else "TypeError") in reasons[1]


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("name", ["statistics_kernel", "gradient_kernel"])
def test_the_kernels_compile_for_sm_90(name, dtype, tmp_path):
    def work():
        os.environ["TRITON_CACHE_DIR"] = str(tmp_path)
        import triton
        from triton.backends.compiler import GPUTarget

        from rlpatch.ops import triton_kernels

        kernel = getattr(triton_kernels, name)
        pointers = {"logits": f"*{dtype}", "scales": "*fp32", "terms": "*fp32", "labels": "*i64", "block": "constexpr"}
        pointers["out"] = f"*{dtype}" if name == "gradient_kernel" else "*fp32"
        signature = {argument: pointers.get(argument, "i32") for argument in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, {"block": triton_kernels.BLOCK})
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
