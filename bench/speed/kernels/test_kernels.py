"""The fused kernel against its peers and against itself, on the CPU or the GPU as `SUITE` says."""

from dataclasses import replace

import pytest

from bench.speed.kernels.contenders import fused, peer
from bench.speed.kernels.peak import PEAK_FLOPS, peak_loop
from bench.speed.kernels.suite import SUITE
from bench.speed.kernels.workload import Case, check

CASES = [
    Case(hidden, SUITE.rows, SUITE.draws, SUITE.evaluations, threads=threads)
    for hidden, threads in SUITE.fields
]
HEADLINE = CASES[0]
on_cpu = pytest.mark.skipif(SUITE.backend != "cpu", reason="measures the CPU")
on_gpu = pytest.mark.skipif(SUITE.backend == "cpu", reason="measures copies to and from a GPU")


@pytest.fixture
def race(measure):
    """Check one contender on one case, then time it. A precision names the fused kernel."""

    def run(table, case, name, **options):
        flow, batch = case.build()
        if name in SUITE.precisions:
            contender = fused(flow, batch, name, case.threads, **options)
        else:
            contender = peer(name, flow, batch, case.threads)
        error = check(contender, flow, batch)
        facts = {"table": table, "name": name, **case.facts(), "error": error}
        measure(contender.run, **facts, settings=contender.settings)

    return run


@pytest.mark.parametrize("draws", [1, SUITE.draws])
@pytest.mark.parametrize("evaluations", SUITE.one_draw_evaluations)
@pytest.mark.parametrize("precision", SUITE.precisions)
def test_draws_a_row(race, precision, evaluations, draws):
    case = replace(HEADLINE, rows=SUITE.rows * SUITE.draws // draws, draws=draws, evaluations=evaluations)
    race("draws", case, precision)


@pytest.mark.parametrize("stacked", [False, True], ids=["one model", "replicates"])
@pytest.mark.parametrize("solver", ["euler", "exponential"])
def test_replicates(race, solver, stacked):
    replicates, rows, draws = SUITE.replicated
    shape = {"replicates": replicates, "rows": rows} if stacked else {"rows": replicates * rows}
    threads = max(case.threads for case in CASES)
    race("replicates", replace(HEADLINE, **shape, draws=draws, solver=solver, threads=threads), SUITE.half)


@on_gpu
@pytest.mark.parametrize("resident", [True, False], ids=["on the card", "numpy"])
def test_copies(race, resident):
    race("resident" if resident else "numpy", HEADLINE, SUITE.half, resident=resident)


@on_cpu
def test_multiply_add_peak(measure):
    measure(peak_loop(), table="peak", flops=PEAK_FLOPS)


@pytest.mark.parametrize("name", SUITE.precisions + SUITE.peers)
@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: f"{case.hidden[0]}x{len(case.hidden)}-{case.threads}"
)
def test_against_peers(race, case, name):
    race("peers", replace(case, rows=SUITE.plain_rows) if name == "plain loop" else case, name)
