"""How a job uses the machine: its device, precision, threads and loader workers."""

import contextlib
import logging
import os
import resource
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from metaloom.datasets.loader.processes import keep_freed_memory
from metaloom.datasets.loader.workers import Workers
from metaloom.engine.config.settings import AnyCase, Settings
from metaloom.engine.distributed import slurm
from metaloom.errors import InputError, RunError
from metaloom.torch_internals import has_bf16_instructions, map_tensors

logger = logging.getLogger("metaloom")

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_DEFAULT_WORKERS, _MOST_CORES = 12, 4096
DRIVER_FIX = "Update the NVIDIA driver, or install a torch that is built for it"
_NVIDIA_DRIVER = Path("/dev/nvidiactl")

_Seconds = Annotated[float, Field(gt=0, le=10**9)]


class OutOfMemoryError(RunError):
    pass


class MachineConfig(Settings):
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """`auto` takes CUDA where there is a GPU."""
    precision: Annotated[Literal["auto", "fast", "fp32", "bf16", "fp16"], AnyCase] = "auto"
    """`auto` is bf16 on a GPU (or fp16) and fp32 on a CPU. `fast` is bf16 on a CPU that has it, too."""
    workers: Annotated[int, Field(ge=0, le=_MOST_CORES)] | None = None
    """Loader processes per rank. By default one on CPU, and up to 12 of the rank's cores on a GPU."""
    threads: Annotated[int, Field(gt=0, le=_MOST_CORES)] | None = None
    """Compute threads per rank. By default the rank's cores, less its workers after the first."""
    deterministic: bool | None = None
    """Use deterministic kernels only. By default on for CPU, where they cost little."""
    sample_timeout: _Seconds = 300
    """Seconds that reading one sample may take."""
    rank_timeout: _Seconds = 1800
    """Seconds that a rank waits for the others."""


class Machine:
    def __init__(self, config: MachineConfig) -> None:
        self.device = _choose_device(config.device)
        on_gpu = self.device.type == "cuda"
        self.dtype = _choose_dtype(config.precision, on_gpu)
        self._copies = torch.Stream(self.device) if on_gpu else None

        cores = slurm.own_cores()
        default_workers = gpu_workers(cores) if on_gpu else 1
        count = default_workers if config.workers is None else config.workers
        self.workers = Workers(count, config.sample_timeout, pin_memory=on_gpu)
        # One worker is idle most of the time. Threads that compete for a core slow each other greatly.
        spare = max(1, cores - max(0, count - 1))
        torch.set_num_threads(config.threads or min(spare, torch.get_num_threads()))
        if max(count, config.threads or 0) > cores:
            logger.warning("`workers` or `threads` is more than the %d core(s) that each rank has.", cores)
        _set_determinism(not on_gpu if config.deterministic is None else config.deterministic)
        if not on_gpu:
            keep_freed_memory()

    def autocast(self) -> torch.autocast:
        reduced = self.dtype != torch.float32
        # A cast weight cached under no_grad would lose its gradient when used again.
        return torch.autocast(self.device.type, self.dtype if reduced else None, reduced, cache_enabled=False)

    def take(self, data: Any) -> Any:
        """Moves tensors, however nested, to the device."""
        if self._copies is None:
            return data
        computing = torch.accelerator.current_stream(self.device)

        def move(tensor: torch.Tensor) -> torch.Tensor:
            moved = tensor.to(self.device, non_blocking=True)
            moved.record_stream(computing)
            return moved

        # The host runs ahead of the device, so on a stream of their own these overlap the step before.
        with self._copies:
            moved = map_tensors(move, data)
        computing.wait_stream(self._copies)
        return moved


def gpu_workers(cores: int) -> int:
    """The loader workers of a GPU rank that has so many cores, unless `workers` is set."""
    return max(1, min(cores - 1, _MOST_DEFAULT_WORKERS))


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**30


@contextlib.contextmanager
def explaining_out_of_memory(message: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # The CPU's allocator raises a plain RuntimeError.
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "CPUAllocator" not in str(error):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold activations, and saving needs the room.
        raise OutOfMemoryError(message) from None


def device_named(name: str | torch.device) -> torch.device:
    """`auto`, or any name of torch's that this machine has."""
    if name == "auto":
        return _choose_device("auto")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # The second is a build without CUDA's.
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"device: cannot use '{name}' ({reason}). Choose cpu, cuda or auto.") from None


def _choose_device(wish: str) -> torch.device:
    if wish == "cpu":
        return torch.device("cpu")
    if trouble := why_gpus_are_unusable():
        if wish == "cuda":
            raise InputError(
                f"device: torch cannot use this machine's GPUs. {DRIVER_FIX}. It says: {trouble}"
            )
        logger.warning(
            "device: running on the CPU, because torch cannot use this machine's GPUs. %s; or set "
            "device=cpu. It says: %s",
            DRIVER_FIX,
            trouble,
        )
    if wish == "auto" and not torch.cuda.is_available():
        return torch.device("cpu")
    local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if local_rank >= gpus:
        raise InputError(
            f"device: rank {local_rank} needs a GPU of its own, and this machine has {gpus}. "
            "Start fewer ranks, or set device=cpu."
        )
    if slurm.gave_ranks() and int(os.environ["LOCAL_WORLD_SIZE"]) < gpus:
        logger.warning("Some of this node's GPUs have no rank. Give srun --ntasks-per-node=%d.", gpus)
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def why_gpus_are_unusable() -> str | None:
    """The count comes from NVML, which also sees the GPUs of a driver that is too old for this torch."""
    has_gpus = _NVIDIA_DRIVER.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    if has_gpus and not torch.backends.cuda.is_built():
        return "Torch not compiled with CUDA enabled."
    if torch.cuda.device_count() and not torch.cuda.is_available():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            return str(error)
    return None


def _choose_dtype(wish: str, on_gpu: bool) -> torch.dtype:
    if on_gpu:
        return _DTYPES.get(wish, torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16)
    has_bf16 = has_bf16_instructions()
    if wish == "bf16" and not has_bf16:
        logger.warning("This CPU has no bf16 instructions, so bf16 is many times slower than precision=fp32.")
    return _DTYPES.get(wish, torch.bfloat16 if wish == "fast" and has_bf16 else torch.float32)


def _set_determinism(on: bool) -> None:
    if on:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_deterministic_debug_mode("error" if on else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
