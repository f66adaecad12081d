"""The sizes of each suite. FOLLMER_BENCH names the one to run: cpu (the default), gpu, cpu-dry or gpu-dry."""

import os
from dataclasses import dataclass, replace

PEER_NAMES = ("plain loop", "torch in chunks", "torch.compile", "ONNX Runtime")


@dataclass(frozen=True)
class Suite:
    backend: str  # follmer's
    device: str  # torch's
    half: str  # the 16-bit type of that back end's products
    peers: tuple[str, ...]
    fields: tuple[tuple[tuple[int, ...], int], ...]  # hidden widths and threads; the first is the headline
    rows: int
    evaluations: int
    chunks: tuple[int, ...]  # the rows at a time that peers may choose from; each divides `rows`
    draws: int = 200
    one_draw_evaluations: tuple[int, ...] = (2, 4, 16)
    replicated: tuple[int, int, int] = (200, 2500, 16)  # replicates, conditions, draws
    stacks: tuple[int, ...] = (8, 200, 1600)  # members that a GPU trains at once
    round_steps: int = 100
    seconds: float = 0.6  # of timed rounds for each benchmark

    @property
    def plain_rows(self) -> int:
        """The plain loop's batch. On a larger one, page faults slow it and flatter the kernel."""
        return self.rows // 4

    @property
    def precisions(self) -> tuple[str, str]:
        return self.half, "float32"


def _tiny(suite: Suite) -> Suite:
    return replace(
        suite,
        device="cpu",
        fields=(suite.fields[0], suite.fields[-1]),
        rows=8,
        evaluations=2,
        chunks=(4,),
        draws=8,
        one_draw_evaluations=(2,),
        replicated=(2, 4, 16),
        stacks=(1,),
        round_steps=3,
        seconds=0,
    )


_WIDTHS = ((64, 64), (48, 48), (64, 64, 64), (96, 96), (128, 128, 128))
_CPU = Suite(
    "cpu",
    "cpu",
    "bfloat16",
    PEER_NAMES,
    (*((hidden, 1) for hidden in _WIDTHS), ((64, 64), 2), ((128, 128, 128), 2)),
    rows=1000,
    evaluations=8,
    chunks=(5, 10, 50, 250),
)
_GPU = Suite(
    "triton",
    "cuda",
    "float16",
    ("plain loop", "torch.compile"),
    tuple((hidden, 1) for hidden in ((64, 64, 64), (64, 64), (128, 128, 128), (256, 256))),
    rows=20_000,
    evaluations=16,
    chunks=(500, 10_000),
    seconds=0.3,
)
SUITES = {"cpu": _CPU, "gpu": _GPU, "cpu-dry": _tiny(_CPU), "gpu-dry": _tiny(_GPU)}
SUITE = SUITES[os.environ.get("FOLLMER_BENCH", "cpu")]
