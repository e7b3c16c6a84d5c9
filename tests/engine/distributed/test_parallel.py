"""The wrappers and the compiler, under what other threads and GPUs do to them."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from metaloom.engine.distributed.parallel import ParallelModel
from metaloom.engine.distributed.ranks import Ranks
from metaloom.models.nn.blocks import Block, compile_blocks

BATCH = SimpleNamespace(is_filler=False, data=torch.ones(3))


def parallel_model(model, ranks=1, device="cpu", compiled=False):
    task = SimpleNamespace(
        config=SimpleNamespace(parallel="ddp", compile=compiled, sync_batch_norm=False),
        losses=lambda model, batch: {"a": {"loss": model(batch.data).sum()}},
        compile=lambda model: compile_blocks([model]),
    )
    alone = Ranks()
    alone.size = ranks
    return ParallelModel(task, model, alone, torch.device(device))


def during_a_collection(work):
    """Does `work` between the garbage collector's two passes, as chance does when another thread collects."""
    results = []

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
    def traverse(*_):
        results.extend([] if results else [work()])
        return 0

    class TypeSpec(ctypes.Structure):
        _fields_ = (
            ("name", ctypes.c_char_p),
            ("sizes", ctypes.c_int * 2),
            ("flags", ctypes.c_uint),
            ("slots", ctypes.c_void_p),
        )

    py_tp_traverse, py_tpflags_have_gc = 71, 1 << 14
    slots = (ctypes.c_void_p * 4)(py_tp_traverse, ctypes.cast(traverse, ctypes.c_void_p))
    spec = TypeSpec(b"tests.Tripwire", flags=py_tpflags_have_gc, slots=ctypes.addressof(slots))
    from_spec = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(("PyType_FromSpec", ctypes.pythonapi))
    kind = from_spec(ctypes.addressof(spec))
    gc.collect()
    tripwire = kind()  # The youngest object, so the first pass comes to it last.
    gc.collect()
    del tripwire
    return results[0]


def test_ddp_outlives_a_garbage_collection_in_another_thread():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel = parallel_model(nn.Linear(3, 1), ranks=2)
        loss = parallel(BATCH)["a"]["loss"]
        during_a_collection(lambda: loss * 2).backward()
        assert parallel.model.weight.grad.tolist() == [[2, 2, 2]]
    finally:
        dist.destroy_process_group()


class Recomputed(Block):
    recompute = True

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, values):
        return self.run(Recomputed._wave, values)

    def _wave(self, values):
        return (values * self.scale).sin()


@pytest.fixture
def compiled_as(monkeypatch):
    """For each graph that is compiled, whether Inductor would have been deterministic."""
    graphs, compile_as_given = [], torch.compile

    def backend(graph, inputs):
        graphs.append(torch._inductor.config.deterministic)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda *a, **more: compile_as_given(*a, backend=backend, **more))
    threads, was_deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(torch._inductor.config._config["deterministic"], "default", False)
    yield graphs
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(was_deterministic)


def test_recomputed_blocks_compile_once_and_deterministically_with_backward_in_another_thread(compiled_as):
    torch.set_deterministic_debug_mode("error")  # As `Machine` does.
    torch.set_num_threads(2)
    parallel = parallel_model(Recomputed(), compiled=True)
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as device_thread:
        device_thread.submit(parallel(BATCH)["a"]["loss"].backward).result()
        assert device_thread.submit(lambda: torch._inductor.config.deterministic).result()
    assert parallel.model.scale.grad == pytest.approx(3 * torch.tensor(0.5).cos())
    assert compiled_as == [True]


@pytest.mark.parametrize(("device", "can_save"), [("cpu", True), ("cuda", False)])
def test_a_gpu_that_has_lost_a_peer_is_not_trusted_with_the_last_step(device, can_save):
    parallel = parallel_model(nn.Linear(3, 1), device=device)
    assert parallel.can_be_saved_alone(RuntimeError("Connection closed by peer")) == can_save
    assert parallel.can_be_saved_alone(ZeroDivisionError())
