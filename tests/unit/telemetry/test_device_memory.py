"""What rlpatch makes of a device's figures and errors."""

import pytest
import torch

import rlpatch
from rlpatch.core.errors import is_out_of_memory
from rlpatch.telemetry import device, recorder
from rlpatch.tools.diagnose.readers.any_file import read_steps
from rlpatch.tools.diagnose.verdict import diagnose
from rlpatch.tools.rehearsal.cpu import memory
from tests.harness.loops import MIB, in_ranks

GIB = 1 << 30


def hold(size):
    return torch.empty(size, dtype=torch.uint8)


def test_another_process_takes_room_and_unmapped_bytes_take_none():
    def loop(_):
        memory.counter().foreign = 600 * MIB
        memory.counter().add_unmapped(900 * MIB)
        kept = hold(400 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            hold(100 * MIB)
        return torch.cuda.memory_allocated() - kept.numel(), torch.cuda.mem_get_info()[0]

    assert in_ranks(1, loop, None, GIB) == [(900 * MIB, 24 * MIB)]


def test_the_peak_of_training_outlasts_a_reset_and_leaves_out_verifys_trials():
    def loop(_):
        counter = memory.counter()
        hold(100 * MIB)
        torch.cuda.reset_peak_memory_stats()
        counter.is_in_trial = True
        hold(300 * MIB)
        counter.is_in_trial = False
        hold(50 * MIB)
        return counter.training_peak // MIB, counter.peak // MIB

    assert in_ranks(1, loop, None, GIB) == [(100, 300)]


def test_a_sleeping_engine_is_left_out_also_of_the_peak_once_it_has_woken():
    def loop(_):
        memory.counter().add_unmapped(600 * MIB)
        weights = hold(100 * MIB)
        hold(700 * MIB)
        asleep = device.memory()
        torch.cuda.empty_cache()
        memory.counter().unmapped = 0
        awake = device.memory()
        del weights
        return [(reading["device_allocated"] // MIB, reading["device_peak"] // MIB) for reading in (asleep, awake)]

    assert in_ranks(1, loop, None, GIB) == [[(100, 800), (700, 800)]]


def leak_beside_a_sleeping_engine(_):
    memory.counter().add_unmapped(8 * GIB)
    leaked = []
    for _ in range(20):
        leaked.append(hold(100 * MIB))
        rlpatch.step()
    recorder.current().flush()


def growth_in(folder):
    findings = diagnose(read_steps(folder)).findings
    return next(finding for finding in findings if finding.kind == "memory_growth" and finding.phase == "device")


def test_the_steps_left_do_not_count_a_sleeping_engine(tmp_path):
    in_ranks(1, leak_beside_a_sleeping_engine, {"gc": False}, 8 * GIB)
    assert growth_in(tmp_path).steps_left == (8 * GIB - 2000 * MIB) // (100 * MIB)


def test_figures_that_pass_the_devices_size_predict_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "unmapped", lambda _: 0)  # as in a trainer's own log
    in_ranks(1, leak_beside_a_sleeping_engine, {"gc": False}, 8 * GIB)
    assert growth_in(tmp_path).steps_left is None
    assert "sleeping vLLM" in growth_in(tmp_path).message


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "Triton Error [CUDA]: out of memory",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "cudaErrorMemoryAllocation",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nFailed to CUDA calloc 10485760 bytes",
    ],
)
def test_each_librarys_way_to_run_out_of_memory_is_recognised(text):
    wrapper = ValueError("the kernel could not be launched")
    assert not is_out_of_memory(wrapper)
    wrapper.__cause__ = RuntimeError(text)
    assert is_out_of_memory(wrapper.__cause__)
    assert is_out_of_memory(wrapper)


@pytest.mark.parametrize(
    "text", ["CUBLAS_STATUS_EXECUTION_FAILED", "an illegal memory access", "out of resource: shared memory"]
)
def test_other_device_errors_are_not(text):
    assert not is_out_of_memory(RuntimeError(text))
