"""The device, the precision and the CPU count."""

import ctypes
import os
import platform
import re

import torch

from hsclrl_lab.files import UserError

DEVICES = ("auto", "cpu", "cuda")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def prepare_device(name: str | torch.device) -> torch.device:
    """`name` is one of DEVICES, or a device with an index, such as "cuda:1"."""
    raise_malloc_thresholds()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"(cpu|cuda)(:\d+)?", str(name)):
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    device = torch.device(name)
    is_available = torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count()
    if device.type == "cuda" and not is_available:
        raise UserError(f"PyTorch finds no CUDA device {str(name)!r}")
    return device


def get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def raise_malloc_thresholds() -> None:
    """glibc unmaps each large tensor when it is freed, so the next one causes page faults."""
    if platform.libc_ver()[0] == "glibc":
        for threshold in (-1, -3):  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(threshold, 1 << 28)


def release_free_memory() -> None:
    """With those thresholds, glibc otherwise keeps the pages of freed tensors."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def describe_device(device: torch.device) -> str:
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return f"{name}, torch {torch.__version__}"
