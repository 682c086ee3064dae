"""Turns the engine's options into a backend. Only the chosen one is imported."""

import ctypes
import logging
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine_core.backends.host import usable_cores
from engine_core.backends.interface import Backend
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError
from engine_core.proto.extras import missing, require_torch, torch_obstacle
from engine_core.proto.launch import Board

logger = logging.getLogger(__name__)

KV_CACHE_DTYPES = {
    "cpu": ("float16", "float32", "int8"),
    "cuda": ("float16", "float32", "fp8"),
    "reference": ("float16", "float32"),
}

_DRIVER_LIBRARY = "libcuda.so.1"
_DRIVER_DEVICE = Path("/dev/nvidiactl")


def create_backend(config: EngineConfig, board: Board | None = None) -> Backend[Any]:
    if (index := _choose_gpu(config)) is not None:
        return _cuda_backend(config, index, _kv_cache_dtype(config, "cuda"))

    threads = config.threads or usable_cores()
    if config.backend == "reference":
        kv_cache_dtype = _kv_cache_dtype(config, "reference")
        require_torch("The reference backend")
        from engine_core.backends.reference import ReferenceBackend

        return ReferenceBackend(threads, kv_cache_dtype)

    from engine_core.backends.cpu.backend import CpuBackend

    backend = CpuBackend(threads, _kv_cache_dtype(config, "cpu"))
    if board:
        backend.share_processors(board)
    return backend


def place_core(config: EngineConfig, seat: int) -> EngineConfig:
    """The options of one of a launcher's cores, whose ranks take a GPU each from `device` up."""
    return place_ranks(config, seat)[0]


def place_ranks(config: EngineConfig, seat: int = 0) -> list[EngineConfig]:
    size = config.tensor_parallel_size
    if (first := _choose_gpu(config)) is None:
        return [replace(config, device="cpu")] * size
    own = range(first + seat * size, first + (seat + 1) * size)
    if own[-1] >= (count := count_gpus()):
        raise ConfigError(
            f"Each rank of each core needs a GPU of its own, and this core would take "
            f"cuda:{own[-1]}, but the last is cuda:{count - 1}. Lower data_parallel_size or "
            "tensor_parallel_size, or use --device cpu."
        )
    return [replace(config, device=f"cuda:{index}") for index in own]


def count_gpus() -> int:
    """Asks NVIDIA's driver, which heeds CUDA_VISIBLE_DEVICES. Importing torch takes seconds."""
    try:
        driver = ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def _kv_cache_dtype(config: EngineConfig, backend: str) -> str:
    dtype = "float16" if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    if dtype not in KV_CACHE_DTYPES[backend]:
        raise ConfigError(
            f"kv_cache_dtype is {dtype!r}, which the {backend} backend does not have. "
            f"Choose from {', '.join(KV_CACHE_DTYPES[backend])}."
        )
    return dtype


def _choose_gpu(config: EngineConfig) -> int | None:
    """The GPU's index, or None for the CPU."""
    wants_gpu = config.backend == "cuda" or config.device.startswith("cuda")
    if config.device == "cpu" or config.backend in ("cpu", "reference"):
        if wants_gpu:
            raise ConfigError(
                f"The {config.backend} backend does not run on device {config.device!r}. "
                "Leave one of the two at 'auto'."
            )
        return None
    index, count = int(config.device.partition(":")[2] or 0), count_gpus()
    obstacle = _cuda_obstacle() if index < count else _driver_obstacle()
    if obstacle and wants_gpu:
        raise ConfigError(f"The GPU cannot be used: {obstacle}.")
    if obstacle:
        logger.warning("Running on the CPU, though there is a GPU: %s.", obstacle)
    elif index < count:
        return index
    elif wants_gpu:
        raise ConfigError(
            f"There is no cuda:{index}: NVIDIA's driver shows {count} GPUs. Check nvidia-smi "
            "and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    return None


def _driver_obstacle() -> str | None:
    """A container may be given a GPU, and not be told where the driver's library is."""
    try:
        ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        if _DRIVER_DEVICE.exists():
            return (
                f"NVIDIA's driver library {_DRIVER_LIBRARY} cannot be loaded. Put its folder on "
                "LD_LIBRARY_PATH (on GKE it is /usr/local/nvidia/lib64)"
            )
    return None


def _cuda_obstacle() -> str | None:
    if obstacle := torch_obstacle("cuda"):
        return obstacle
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch"
    if not torch.cuda.is_available():
        return (
            f"torch was built for CUDA {torch.version.cuda}, which it cannot start with this "
            "driver. Update the driver, or install a build of torch for an older CUDA"
        )
    return missing("triton", "cuda")


def _cuda_backend(config: EngineConfig, index: int, kv_cache_dtype: str) -> Backend[Any]:
    from engine_core.backends.cuda import gpu
    from engine_core.backends.cuda.adapters import AdapterLimits
    from engine_core.backends.cuda.backend import GRAPH_ROWS, CudaBackend

    return CudaBackend(
        gpu.Gpu(index, config.gpu_memory_utilization),
        kv_cache_dtype,
        AdapterLimits(config.max_loras if config.enable_lora else 0, config.max_lora_rank),
        packed_dtype="bfloat16" if config.dtype == "auto" else config.dtype,
        batch_invariant=config.batch_invariant,
        recorded_rows=() if config.enforce_eager else GRAPH_ROWS,
    )
