"""`rlpatch doctor`'s self-checks, as far as a CPU can run them."""

import torch

from rlpatch.ops import benchmark
from rlpatch.tools.cli import main, self_checks
from tests.harness.loops import in_ranks

CPU = torch.device("cpu")


def test_without_a_gpu_they_are_skipped_and_say_why():
    checks = self_checks.run_all(has_torch=True)
    assert checks.pop("leaked hooks").result == "passed"
    assert set(checks) == {"CUDA event timer", "logits kernel", "allocator", "logits benchmark"}
    assert set(checks.values()) == {self_checks.Check("skipped", "no GPU")}


def test_doctor_names_a_failed_check_before_its_tables(monkeypatch, capsys):
    monkeypatch.setattr(self_checks, "run_all", lambda **_: {"allocator": self_checks.Check("failed", "no reason")})
    assert main(["doctor"]) == 1
    answer = capsys.readouterr().out.partition("\n\n")[0]
    assert "patches are ready for verl" in answer
    assert "self-checks failed: allocator" in answer


def test_the_allocator_check_fails_if_nothing_comes_back():
    def both(_):
        working = self_checks._allocator(CPU)
        torch._C._cuda_emptyCache = lambda: None
        return working.result, self_checks._allocator(CPU).result

    assert in_ranks(1, both, device=1 << 30) == [("passed", "failed")]


def test_the_benchmark_fails_if_copies_are_made(monkeypatch):
    monkeypatch.setattr(benchmark, "VOCABULARY", 20_000)
    assert self_checks._benchmark(CPU, tokens=512).result == "passed"
    monkeypatch.setattr(self_checks, "logprob_entropy", benchmark.unfused)
    assert self_checks._benchmark(CPU, tokens=64).result == "failed"
