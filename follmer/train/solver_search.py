"""The search for the cheapest solver that is accurate enough, for tables and images alike."""

from collections.abc import Callable, Iterable

from follmer.engine.model import Solver
from follmer.engine.solvers import second_order_solvers


def cheapest_solver(
    budgets: Iterable[int], measured: Callable[[str, int, bool], Solver], passes: Callable[[Solver], bool]
) -> Solver:
    """The first second-order solver that passes, or else the most accurate of the last budget.

    `budgets` are rising counts of evaluations. `measured(name, steps, half_precision)` gives a solver with
    its error.
    """
    exact: Solver | None = None
    for evaluations in budgets:
        # 16-bit products run twice as fast, so they are worth up to twice the evaluations.
        if exact is not None and evaluations >= 2 * len(exact.table):
            break
        choices = (measured(name, steps, False) for name, steps in second_order_solvers(evaluations))
        ranked = sorted(choices, key=lambda solver: solver.error)
        if best := next(filter(passes, ranked), None):
            exact = exact or best
            if passes(half_precision := measured(best.name, best.steps, True)):
                return half_precision
    return exact or ranked[0]
