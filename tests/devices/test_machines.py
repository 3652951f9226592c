"""Why a GPU cannot be used, and memory that runs out. The messages are torch's own."""

import pytest
import torch
from short_runs import COMMAND

from bench import BenchError
from bench.core.slicing import Slicer
from bench.runs.gpus import default_device

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
)
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU"
WITHOUT_PROFILE = [word for word in COMMAND if word not in ("--profile", "small")]
PYPI_KERNELS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def machine(monkeypatch):
    """Gives torch a CUDA version, and either the error with which CUDA fails or some cards."""

    def set_up(cuda="13.0", error=None, cards=(), kernels=PYPI_KERNELS):
        def init():
            raise RuntimeError(error)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards) and not error)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: kernels)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: cards[index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index=0: f"Card {index}")

    return set_up


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"cuda": None}, "is a build without CUDA"),
        ({"error": NO_DRIVER}, "No NVIDIA GPU with a driver was found"),
        ({"error": "No CUDA GPUs are available"}, "No CUDA GPUs are available"),
        ({"error": "Error 803: unsupported display driver / cuda driver combination"}, "Error 803"),
        # The driver still counts the cards that torch cannot use.
        ({"error": OLD_DRIVER, "cards": [(8, 0)] * 4}, "supports CUDA 12.4, but this torch needs CUDA 13.0"),
    ],
)
def test_the_true_reason_for_the_small_profile_is_given(cli, machine, state, cause):
    machine(**state)
    result = cli(*WITHOUT_PROFILE)
    assert result.returncode == 0
    assert cause in result.stderr
    assert "profile small, on CPU" in result.stderr


def test_hidden_gpus_are_named_also_when_the_paper_profile_is_asked_for(cli, machine, monkeypatch):
    machine(error="No CUDA GPUs are available")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES is ''" in cli(*COMMAND, "--profile", "paper").stderr
    assert "CUDA" not in cli(*COMMAND).stderr


@pytest.mark.parametrize("cards", [[(7, 0)], [(8, 0), (7, 0)]])
def test_a_card_without_kernels_is_refused_before_training(cli, machine, work, cards):
    machine(cards=cards)
    result = cli(*COMMAND)
    assert result.returncode == 1
    assert f"no kernels for the Card {len(cards) - 1} (compute capability 7.0)" in result.stderr
    assert not work.loads


@pytest.mark.parametrize(
    ("card", "kernels", "runs"),
    [
        ((8, 9), PYPI_KERNELS, True),
        ((12, 1), PYPI_KERNELS, True),
        ((9, 0), ["sm_90a"], True),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((12, 0), ["sm_90"], False),
        ((7, 0), ["sm_75", "compute_75"], False),
    ],
)
def test_kernels_serve_later_cards_of_their_generation_and_ptx_all_later_cards(machine, card, kernels, runs):
    machine(cards=[card], kernels=kernels)
    if runs:
        assert default_device().type == "cuda"
    else:
        with pytest.raises(BenchError, match="no kernels"):
            default_device()


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8589934592 bytes."),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8589934592 bytes."),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.02 GB)"),
        RuntimeError("std::bad_alloc"),
        RuntimeError("bad allocation"),
        MemoryError(),
    ],
    ids=repr,
)
def test_slices_shrink_however_the_lack_of_memory_is_reported(error):
    def at_most_three(rows):
        if rows.stop - rows.start > 3:
            raise error
        return list(range(20)[rows])

    assert [row for rows in Slicer().map(at_most_three, 20) for row in rows] == list(range(20))


def test_another_error_about_memory_is_passed_on():
    def broken(rows):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="illegal memory access"):
        Slicer().map(broken, 20)
