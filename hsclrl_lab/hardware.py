"""Hardware detection: the device, the CPU count and bf16 support."""

import ctypes
import os
import platform
from functools import cache

import torch

from hsclrl_lab.files import UserError

DEVICES = ("auto", "cpu", "cuda")


def prepare_device(name: str) -> torch.device:
    raise_malloc_thresholds()
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda: PyTorch finds no CUDA device")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def raise_malloc_thresholds() -> None:
    """glibc unmaps each large tensor when it is freed, so the next one causes page faults."""
    if platform.libc_ver()[0] == "glibc":
        for threshold in (-1, -3):  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(threshold, 1 << 28)


@cache
def get_compute_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware multiplies it natively. Emulated, it is far slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # The last check respects ONEDNN_MAX_CPU_ISA. It exists only where PyTorch has oneDNN.
        native = (
            torch.backends.mkldnn.is_available()
            and torch.cpu.get_capabilities().get("avx512_bf16", False)
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    return torch.bfloat16 if native else torch.float32


def describe_device(device: torch.device) -> str:
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name() if device.type == "cuda" else cpu
    return f"{name}, {get_compute_dtype(device)}, torch {torch.__version__}"
