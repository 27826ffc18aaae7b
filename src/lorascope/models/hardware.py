"""Chooses the device and the precision."""

import ctypes
import math
import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import psutil
import torch

from lorascope.defaults import Precision
from lorascope.errors import LorascopeError, summarise_error
from lorascope.settings import Compute

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Hardware:
    """With `spread`, a language model's layers are sharded across all GPUs, and `device` receives its inputs."""

    device: torch.device
    dtype: torch.dtype
    spread: bool = False
    nf4: bool = False

    @property
    def precision(self) -> Precision:
        return "nf4" if self.nf4 else "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @property
    def device_count(self) -> int:
        return torch.cuda.device_count() if self.spread and self.device.type == "cuda" else 1

    @property
    def memory(self) -> int:
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory()
        if self.device.type != "cuda":
            return psutil.virtual_memory().total
        return sum(torch.cuda.get_device_properties(index).total_memory for index in self._cuda_indices)

    @property
    def _cuda_indices(self) -> Sequence[int]:
        if self.device.type != "cuda":
            return []
        return range(self.device_count) if self.spread else [self.device.index]

    def measure_used_memory(self) -> int:
        """Return the bytes that any process uses on the CUDA devices, except torch's cache. Other devices give 0."""
        used_bytes = 0
        for index in self._cuda_indices:
            free_bytes, total_bytes = torch.cuda.mem_get_info(index)
            cached_bytes = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
            used_bytes += total_bytes - free_bytes - cached_bytes
        return used_bytes

    def describe(self) -> dict[str, str]:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else str(self.device)
        return {"device": name, "precision": self.precision, "threads": str(torch.get_num_threads())}


def choose_hardware(compute: Compute) -> Hardware:
    name = requested = compute.device.strip().lower()
    if name in ("auto", "spread"):
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LorascopeError(
            f"The device '{name}' cannot be used ({summarise_error(error)}); try `device` cpu."
        ) from error
    if device.type == "cpu":
        _retain_freed_memory()
    elif device.type == "cuda":
        # cuDNN's attention builds a plan for each new shape, and nearly every batch has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    use_bf16 = compute.precision == "bf16" or (compute.precision != "fp32" and has_bf16(device))
    return Hardware(
        device, torch.bfloat16 if use_bf16 else torch.float32, requested == "spread", compute.precision == "nf4"
    )


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. A copy from the host to CUDA does not wait for the kernels in the queue."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` supports bf16 natively. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@cache
def _retain_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the kernel, which causes page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def measure_matmul_throughput(hardware: Hardware, seconds: float = 0.3) -> float:
    """Return the peak floating-point operations per second in large matmuls."""
    side = 1024 if hardware.device.type == "cpu" else 4096
    matrix = torch.randn(side, side, device=hardware.device, dtype=hardware.dtype)
    min_seconds = math.inf
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or min_seconds == math.inf:
        float((matrix @ matrix)[0, 0])  # Reading a value synchronises the device.
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return 2 * side**3 / min_seconds
