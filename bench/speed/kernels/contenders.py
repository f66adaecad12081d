"""The fused kernels and their peers, ready to time, with each peer at the best settings of a short search."""

import functools
import timeit
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bench.speed.kernels import peers
from bench.speed.kernels.peers import Solve, Tuning
from bench.speed.kernels.runtime_peer import runtime_loop
from bench.speed.kernels.suite import SUITE
from bench.speed.kernels.workload import Contender, rows_of
from follmer.engine.backends import make_sampler
from follmer.engine.options import Options
from follmer.engine.selfcheck import CheckedSampler
from follmer.kernels.sampling_spec import Batch, Flow

_CUDA = SUITE.device == "cuda"


def fused(flow: Flow, batch: Batch, precision: str, threads: int, resident: bool = True) -> Contender:
    """With `resident`, a GPU's inputs and results stay on the card. Otherwise they are numpy arrays."""
    sampler = make_sampler(flow, Options(backend=SUITE.backend, threads=threads), precision != "float32")
    array = np.empty((len(batch.keys), batch.rows, batch.draws, flow.targets), np.float32)
    if resident and isinstance(sampler, CheckedSampler):
        out = torch.empty(array.shape, device=SUITE.device)
        run = _finishing(functools.partial(sampler.gpu.run, sampler.gpu.upload(batch), out))
    else:
        run, out = functools.partial(sampler.draw, batch, array), torch.from_numpy(array)
    return Contender(run, out, not sampler.path.endswith("float32"), settings={"path": sampler.path})


def peer(name: str, flow: Flow, batch: Batch, threads: int) -> Contender:
    device = SUITE.device
    if name == "plain loop":
        plain = peers.as_contender(
            peers.plain_loop(flow, device), flow, batch, device, Tuning(batch.rows), threads
        )
        return replace(plain, run=_finishing(plain.run))

    @functools.cache
    def solver(tuning: Tuning) -> Solve:
        if name == "ONNX Runtime":
            return runtime_loop(flow, tuning, threads)
        return (peers.compiled_loop if name == "torch.compile" else peers.chunk_loop)(flow, device, tuning)

    def build(tuning: Tuning, part: Batch) -> Contender:
        contender = peers.as_contender(solver(tuning), flow, part, device, tuning, threads)
        return replace(contender, run=_finishing(_as_graph(contender.run)))

    torch.compiler.reset()  # earlier fields' code would count against the limit on recompiling
    trial = rows_of(batch, slice(0, 2 * max(SUITE.chunks)))
    return build(search(_choices(name, threads), lambda tuning: build(tuning, trial).run), batch)


def _choices(name: str, threads: int) -> dict[str, tuple[Any, ...]]:
    """The values to try for each setting, the likeliest first."""
    shared = {"chunk": SUITE.chunks[::-1], "workers": (threads, 1)}
    if name == "ONNX Runtime":  # its CPU provider has no bfloat16 product
        return {"hoisted": (True, False), **shared, "chunk": SUITE.chunks}
    if name == "torch in chunks":
        return {"precision": SUITE.precisions, **shared, "hoisted": (True, False)}
    if SUITE.backend == "triton":
        return {"precision": (SUITE.half,), "hoisted": (True,), **shared, "autotuned": (False, True)}
    # Each try is a compilation, and the smallest chunks lose to the cost of calling compiled code.
    return {"precision": SUITE.precisions, "hoisted": (True,), **shared, "chunk": SUITE.chunks[:-3:-1]}


def search(choices: dict[str, tuple[Any, ...]], runner: Callable[[Tuning], Callable[[], None]]) -> Tuning:
    """Vary one setting at a time. The best chunk depends on the precision, so each has its own pass."""

    @functools.cache
    def seconds(tuning: Tuning) -> float:
        return min(timeit.repeat(runner(tuning), number=1, repeat=3)[1:])

    def descend(precision: str) -> Tuning:
        best = replace(Tuning(**{name: values[0] for name, values in choices.items()}), precision=precision)
        for name, values in choices.items():
            if name != "precision":
                best = min((replace(best, **{name: value}) for value in values), key=seconds)
        return best

    return min(map(descend, choices.get("precision", ("float32",))), key=seconds)


def _finishing(run: Callable[[], object]) -> Callable[[], None]:
    def finish() -> None:
        run()
        if _CUDA:
            torch.cuda.synchronize()

    return finish


def _as_graph(run: Callable[[], None]) -> Callable[[], None]:
    """On a GPU, one CUDA graph of the whole call: noise, every chunk and every step."""
    if not _CUDA:
        return run
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()  # compiles and tunes, which a capture forbids
    with torch.cuda.graph(graph, stream=stream):
        run()

    # The graph holds only addresses. Keeping `run` keeps the tensors behind them.
    def replay(owner: object = run) -> None:
        graph.replay()

    return replay
