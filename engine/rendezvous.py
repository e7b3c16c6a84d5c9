"""How the ranks of a job find each other, also after torchrun has restarted them."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from metaloom.engine.distributed.launch import note_joined, rendezvous_address


def join(rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
    store = next(rendezvous(rendezvous_address(), rank, size, timeout=timeout))[0]
    # torchrun keeps one store across restarts, and the last attempt's addresses are still in it. Its own
    # count of restarts cannot tell attempts apart: each node counts only the failures that it saw itself.
    attempt = _open_attempt(store, size) if rank == 0 else _find_attempt(store, rank, timeout)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    store = PrefixStore(f"attempt {attempt}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    note_joined()


def _open_attempt(store: Store, size: int) -> int:
    attempt = store.add("attempts", 1)
    store.wait([f"{attempt}/rank {rank}" for rank in range(1, size)])
    store.set(f"{attempt}/full", "")
    return attempt


def _find_attempt(store: Store, rank: int, timeout: timedelta) -> int:
    """The attempt that became full after this process entered it. No earlier one can."""
    deadline, entered = time.monotonic() + timeout.total_seconds(), None
    while time.monotonic() < deadline:
        attempt = store.add("attempts", 0)
        if store.check([f"{attempt}/full"]):
            if attempt == entered:
                return attempt
        elif attempt != entered:
            store.set(f"{attempt}/rank {rank}", "")
            entered = attempt
        time.sleep(0.02)
    raise dist.DistStoreError("Not all ranks have come.")
