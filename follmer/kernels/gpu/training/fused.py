"""Launching the fused trainer: a problem's tensors, and a `StackTrainer` on top of them."""

from typing import Any

import numpy as np
import torch
import triton.language as tl

from follmer.kernels.gpu.device import Device, Launch
from follmer.kernels.gpu.noise import INTERPRETED
from follmer.kernels.gpu.training.kernel import run_batches
from follmer.kernels.gpu.training.layout import AVERAGED, COPIES, PARAMETERS, TILE, WARPS, WIDTH, Layout
from follmer.kernels.sampling_spec import Network
from follmer.kernels.torch_parts import roster
from follmer.kernels.training_spec import BETA_1, BETA_2, Loss, Member, TrainingProblem, held_weights


class FusedTrainer:
    def __init__(self, problem: TrainingProblem, members: list[Member], start: Network, card: Device) -> None:
        self.card, self.path = card, f"{card.name} fused"
        self.layout = layout = Layout.of(start)
        self.held_weights = held_weights(problem, members)
        self.best = card.tensor(layout.pack(start), torch.float32)
        self.state = self.best.new_zeros(len(members), len(COPIES), layout.rows, WIDTH)
        self.state[:, PARAMETERS] = self.state[:, AVERAGED] = self.best

        (_, rows, targets), features, time = problem.targets.shape, problem.inputs.shape[2], problem.time
        table, order = roster(members)
        offsets, sources = input_sources(problem, layout)
        floats = {name: getattr(problem, name) for name in ("inputs", "targets", "widths", "weights")}
        floats |= sources | {
            "constants": np.full(targets, problem.base if problem.loss == Loss.EVENT else problem.reach)
        }
        self.arguments: dict[str, Any] = {
            **{name: card.tensor(array, torch.float32) for name, array in floats.items()},
            "state": self.state,
            "scratch": self.best.new_empty(len(members), layout.scratch_size(problem)),
            "roster": card.tensor(table, torch.int64),
            "order": card.tensor(order, torch.int64),
            "offsets": card.tensor(offsets, torch.int32),
            "size": layout.rows * WIDTH,
            "scratch_size": int(layout.scratch_size(problem)),
            "padded_inputs": _bound(len(offsets)),
            "batch": _bound(problem.batch),
            "rows": rows,
            "input_rows": rows * (len(problem.inputs) > 1),
            "features": _bound(features),
            "first_ramp": layout.inputs - len(problem.ramps),
            "decay": float(problem.decay),
            "time_low": float(time.low),
            "time_span": float(time.high - time.low),
            **{name: int(getattr(time, name)) for name in ("times_t", "over_sigma")},
            "probit": int(problem.probit),
            "LOSS": int(problem.loss),
            "TARGETS": targets,
            "HEAD_ROWS": layout.head_rows,
            "PANEL": layout.panel,
            "MIDDLES": len(layout.hidden) - 2,
            "num_warps": WARPS,
            "enable_fp_fusion": True,
        }

    def advance(self, active: np.ndarray, steps: range, rates: np.ndarray, ema_rate: float) -> np.ndarray:
        learning, judging = self.plan(active, steps, rates, ema_rate)
        with self.card.current():
            if steps:
                learning.run()
            judging.run()
            return judging.arguments["totals"].cpu().numpy() / self.held_weights[active]

    def plan(
        self, active: np.ndarray, steps: range, rates: np.ndarray, ema_rate: float
    ) -> tuple[Launch, Launch]:
        """The launch that takes the steps, and the one that sums the held-out losses."""
        taken = np.arange(steps.start, steps.stop)[:, None] + 1
        arguments = self.arguments | {
            "totals": self.best.new_full((len(active),), np.nan, dtype=torch.float64),
            "active": self.card.tensor(np.ascontiguousarray(active), torch.int64),
            "rates": self.card.tensor(np.ascontiguousarray(rates), torch.float32),
            "corrections": self.card.tensor(1 / (1 - np.array([BETA_1, BETA_2]) ** taken), torch.float32),
            "first_step": steps.start,
            "steps": len(steps),
            "ema_rate": float(ema_rate),
        }
        learning, judging = (Launch(run_batches, len(active), arguments | {"LEARN": on}) for on in (1, 0))
        return learning, judging

    def keep(self, active: np.ndarray) -> None:
        chosen = self.card.tensor(np.ascontiguousarray(active), torch.int64)
        self.best[chosen] = self.state[chosen, AVERAGED]

    def kept(self) -> Network:
        return self.layout.unpack(self.best.cpu().numpy())


def input_sources(problem: TrainingProblem, layout: Layout) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """For each of the first layer's rows: its staged column's offset in tiles, and what is done to it."""
    ramps, padded = problem.ramps, layout.panels * layout.panel
    first_ramp, constant = layout.inputs - len(ramps), layout.inputs
    first_feature, first_column = first_ramp - problem.inputs.shape[2], 1 + 2 * problem.targets.shape[2]
    columns = np.zeros(padded, np.int64)
    columns[:constant] = first_column + np.r_[np.arange(first_ramp), first_feature + ramps.columns]
    lows, slopes, centres, lassos = np.zeros((4, padded))
    lows[first_ramp:constant] = ramps.low
    slopes[:constant] = np.r_[np.ones(first_ramp), 1 / (ramps.high - ramps.low)]
    centres[first_ramp : constant + 1] = np.r_[ramps.centre, -1]
    lassos[first_feature:constant] = problem.lasso
    return columns * (problem.batch // TILE), {
        "lows": lows,
        "slopes": slopes,
        "centres": centres,
        "lassos": lassos,
    }


def _bound(count: int) -> Any:
    """Triton 3.6's interpreter can loop only over a constant."""
    return tl.constexpr(int(count)) if INTERPRETED else int(count)
