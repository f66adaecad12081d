"""CUDA graphs: recording some work once, so that repeating it costs one launch."""

import threading
from collections.abc import Callable
from itertools import chain
from weakref import WeakValueDictionary

import torch

# Triton's first compilation, its interpreter and a graph's capture are not safe for threads.
# A launch only queues work, so the lock is held briefly.
LAUNCHING = threading.RLock()
_STREAM_POOL = 32  # torch hands out this many streams for a device, in rotation

# Streams are kept, since cuBLAS holds on to a workspace for every stream that it has seen.
_streams: dict[int, list[torch.cuda.Stream]] = {}
_graph_on: "WeakValueDictionary[torch.cuda.Stream, torch.cuda.CUDAGraph]" = WeakValueDictionary()


def repeat(step: Callable[[], None], count: int, device: torch.device) -> None:
    """Call `step` this often. On a GPU its launches are replayed, so all that it changes must be in place."""
    if device.type != "cuda" or count < 2:
        for _ in range(count):
            step()
        return
    with torch.cuda.device(device):
        graph = captured(step)
        again = step if graph is None else graph.replay
        for _ in range(count - 1):
            again()
        torch.cuda.current_stream().synchronize()  # the graph's memory is freed with it


def captured(work: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
    """Do `work` once, and return a graph that does it again, or None if it cannot be captured."""
    with LAUNCHING:
        device = torch.cuda.current_device()
        stream = _unused_stream(device)
        if stream is None:
            work()
            return None
        stream.wait_stream(torch.cuda.current_stream())
        # When a capture fails, torch restores neither the current stream nor the generator.
        with torch.cuda.stream(stream):
            work()  # compiles kernels and sets cuBLAS up, neither of which can be captured
            generator = torch.cuda.default_generators[device]
            state = generator.clone_state()
            graph = torch.cuda.CUDAGraph()
            try:
                # This waits for the first run. In the default mode, other threads could break the capture.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    work()
            except RuntimeError:
                generator.graphsafe_set_state(state)
                return None
        _graph_on[stream] = graph
        return graph


def _unused_stream(device: int) -> torch.cuda.Stream | None:
    """One with no live graph: destroying a graph frees its stream's cuBLAS workspace (pytorch#193402)."""
    kept = _streams.setdefault(device, [])
    fresh = (torch.cuda.Stream(device) for _ in range(_STREAM_POOL))
    stream = next((stream for stream in chain(kept, fresh) if stream not in _graph_on), None)
    if stream is not None and stream not in kept:
        kept.append(stream)
    return stream
