"""Capture, against a stand-in for torch.cuda that fails as the real one does."""

import itertools
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from follmer.kernels import graphs
from follmer.kernels.module import sampling_precision


class Stream:
    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class Graph:
    replays = 0

    def replay(self):
        Graph.replays += 1


class Cuda:
    """A failed capture leaves its stream current and the generator capturing, as `torch.cuda.graph` does."""

    CUDAGraph = Graph

    def __init__(self):
        self.now = self.default = Stream()
        self.pool = itertools.cycle([Stream() for _ in range(32)])
        self.state, self.capturing, self.used = "ready", False, []
        self.default_generators = [
            SimpleNamespace(
                clone_state=lambda: self.state,
                graphsafe_set_state=lambda state: setattr(self, "state", state),
            )
        ]
        self.Stream, self.device = lambda device: next(self.pool), lambda device: nullcontext()
        self.current_device, self.current_stream = lambda: 0, lambda: self.now

    @contextmanager
    def stream(self, stream):
        before, self.now = self.now, stream
        try:
            yield
        finally:
            self.now = before

    @contextmanager
    def graph(self, graph, stream, capture_error_mode):
        before, self.now, self.state, self.capturing = self.now, stream, "capturing", True
        self.used.append(stream)
        try:
            yield
        finally:
            self.capturing = False
        self.now, self.state = before, "ready"


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(cuda=Cuda()))
    monkeypatch.setattr(graphs, "_streams", {})
    monkeypatch.setattr(Graph, "replays", 0)
    return graphs.torch.cuda


@pytest.mark.parametrize("capturable", [True, False])
def test_every_step_is_taken_and_a_failed_capture_leaves_nothing_broken(cuda, capturable):
    taken = []

    def step():
        if not cuda.capturing:
            taken.append(1)
        elif not capturable:
            raise RuntimeError("operation not permitted when stream is capturing")

    graphs.repeat(step, 5, torch.device("cuda"))
    assert (len(taken), Graph.replays) == ((1, 4) if capturable else (5, 0))
    assert (cuda.now, cuda.state) == (cuda.default, "ready")


def test_no_other_thread_launches_during_a_capture(cuda):
    acquired = []

    def step():
        other = threading.Thread(target=lambda: acquired.append(graphs.LAUNCHING.acquire(blocking=False)))
        other.start()
        other.join()

    graphs.repeat(step, 2, torch.device("cuda"))
    assert acquired == [False, False]


def test_live_graphs_never_share_a_stream(cuda):
    live = [graphs.captured(lambda: None) for _ in range(33)]
    assert len(set(cuda.used)) == len(cuda.used) == 32
    assert live[32] is None
    live[7] = None
    assert graphs.captured(lambda: None) is not None
    assert cuda.used[-1] is cuda.used[7]


@pytest.mark.parametrize(
    ("work", "needs_host"),
    [
        (lambda x: torch.nn.functional.silu(x[x.argsort()] * torch.tensor(2.0)).cumsum(0), False),
        (lambda x: x * x.sum().item(), True),
        (lambda x: x if x.sum() > 0 else -x, True),
        (lambda x: x[x > 0], True),
        (lambda x: x.to("meta"), True),
    ],
)
def test_a_module_that_needs_the_host_is_noticed(work, needs_host):
    pytest.importorskip("triton")
    from follmer.kernels.gpu.module import HostWatch

    with HostWatch() as watch:
        work(torch.arange(4.0))
    assert watch.found == needs_host


def test_float32_images_turn_tf32_off_and_back_on():
    convolutions = torch.backends.cudnn.conv
    with sampling_precision(torch.device("cuda"), half_precision=False):
        assert convolutions.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert convolutions.fp32_precision == "tf32"
