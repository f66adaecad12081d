"""Some rows' laws: where their knots come from, and drawing from them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from follmer.engine.backends import get_law_sampler, get_sampler, required_device
from follmer.engine.conditioner import Conditioned
from follmer.engine.model import KNOT_REACH, Model
from follmer.engine.options import Options, asks_for_flow, table_for
from follmer.kernels.cpu.law import rising_knots
from follmer.kernels.law_spec import Counters, Curve, Laws, Scores
from follmer.kernels.sampling_spec import Batch, Sampler, adds_noise

FINE_KNOTS = 257  # where the flow itself is asked for
CHUNK_VALUES = 1 << 22  # in a chunk's conditions and results together
_FOLDED_KNOTS = 65  # more mark a jump, which the mean's quadrature must be told of
_IDENTITY = Curve.identity(1, 1)


def is_stochastic(model: Model, options: Options) -> bool:
    return adds_noise(table_for(model, options))


def wants_flow(options: Options) -> bool:
    """Whether the caller asked for the flow itself, so that nothing may stand in for it."""
    return asks_for_flow(options) or options.backend == "torch"


def knot_count(model: Model, options: Options) -> int:
    return FINE_KNOTS if model.knots is None or wants_flow(options) else model.knots.count


def reads_knots(model: Model, options: Options, draws: int) -> bool:
    """Whether this many draws a row come from the knots, rather than from a trajectory each."""
    if model.targets > 1 or wants_flow(options) or is_stochastic(model, options):
        return False
    ready = model.knots is not None and (model.knots.generator is not None or model.unconditional)
    return ready or draws >= knot_count(model, options)


def drawing_path(model: Model, options: Options, draws: int) -> str:
    """What makes this many draws a row, for the user."""
    if reads_knots(model, options, draws):
        return f"{required_device().name if options.backend == 'triton' else 'cpu'} fused knots"
    return get_sampler(model, options)[1].path


def rows_per_chunk(model: Model, draws: int, options: Options | None = None) -> int:
    """With `options`, there is room for each row's knots too."""
    knots = 0 if options is None or model.targets > 1 else knot_count(model, options)
    return max(1, CHUNK_VALUES // (model.replicates * (model.field.inputs + knots + draws * model.targets)))


def states(sampler: Sampler, conditions: np.ndarray, noise: np.ndarray, replicates: int) -> np.ndarray:
    """The flow's final states from `noise`, (replicates|1, rows|1, draws, targets), in float32."""
    batch = _batch(conditions, noise.shape[2], Counters(np.zeros(replicates, np.uint64)), noise)
    return _integrate(sampler, batch, noise.shape[3])


def flow_knots(sampler: Sampler, conditions: np.ndarray, count: int, replicates: int) -> Curve:
    scores = np.linspace(-KNOT_REACH, KNOT_REACH, count, dtype=np.float32)
    found = states(sampler, conditions, scores[None, None, :, None], replicates)[..., 0]
    return rising_knots(found - scores, KNOT_REACH)


@dataclass(frozen=True, eq=False)
class RowLaws:
    """The laws of a chunk of rows. Every answer is read from one of these."""

    model: Model
    options: Options
    rows: Conditioned

    @staticmethod
    def of(model: Model, features: np.ndarray, options: Options) -> "RowLaws":
        return RowLaws(model, options, model.conditioner(features, model.response, options.threads))

    @cached_property
    def knots(self) -> Curve:
        """One target's map from body score to state, from its generator or else from the flow."""
        model, options = self.model, self.options
        if model.knots and model.knots.generator and not wants_flow(options):
            return rising_knots(model.knots.generator(self.rows.conditions[0], options.threads), KNOT_REACH)
        # A stochastic solver has no map, and its knots only say where the point masses lie in order.
        if is_stochastic(model, options):
            return _IDENTITY
        # 16-bit rounding would make the slopes noisy.
        sampler = get_sampler(model, replace(options, precision="float32"))[1]
        count = knot_count(model, options)
        if not model.unconditional:
            return flow_knots(sampler, self.rows.conditions, count, model.replicates)
        kept = _shared_knots.setdefault(model, {})
        if (key := (count, table_for(model, options).tobytes())) not in kept:
            nothing = np.zeros((1, 1, model.condition_width), np.float32)
            kept[key] = flow_knots(sampler, nothing, count, model.replicates)
        return kept[key]

    def marginal(self, target: int = 0, knots: Curve | None = None) -> Laws:
        """One target's laws. Of several, it is the map from that target's normal score."""
        response = self.model.response
        support = response.supports[target]
        chances, gain = self.rows.chances_and_gain(target)
        residuals = self.model.residuals[:, target]
        if knots is None:
            knots = self.knots if self.model.targets == 1 else _IDENTITY
            if self.model.unconditional and 2 < knots.values.shape[-1] <= _FOLDED_KNOTS:
                residuals = _folded(knots, self.model)
                knots = _IDENTITY
        location, scale = self.rows.location_and_scale(target)
        return Laws(
            support,
            residuals,
            knots,
            location,
            scale,
            gain,
            chances,
            response.mass_edges[target],
        )

    def draw(
        self,
        noise: Counters | np.ndarray,
        out: np.ndarray,
        draws: int | None = None,
        counters: Counters | None = None,
        step_noise: np.ndarray | None = None,
    ) -> None:
        """Fill `out`, (replicates, rows, draws, targets), in float32 or float64.

        An array of `noise` is float32, (replicates|1, rows|1, draws, targets). A stochastic solver then takes
        its steps' noise from `counters`, or from `step_noise` as `Batch` has it. `draws` is the count for
        each row in the whole job, if `out` holds a part: it decides the method, which all parts must share.
        """
        model = self.model
        shape = out.shape[2:]
        maps = get_law_sampler(self.options)
        given = None if isinstance(noise, Counters) else noise
        scores: Scores = noise if isinstance(noise, Counters) else noise[..., 0]
        if reads_knots(model, self.options, shape[0] if draws is None else draws):
            return maps.draw(self.marginal(), scores, out[..., 0])

        if model.targets == 1:
            inner = np.isfinite(model.response.mass_edges[0]).any()
            laws = self.marginal(knots=self._placing_knots() if inner else _IDENTITY)
            given = np.empty(out.shape, np.float32)
            maps.body_scores(laws, scores, given[..., 0])
        counters = noise if isinstance(noise, Counters) else counters
        counters = counters or Counters(np.zeros(model.replicates, np.uint64))
        batch = replace(_batch(self.rows.conditions, shape[0], counters, given), step_noise=step_noise)
        final = _integrate(get_sampler(model, self.options)[1], batch, model.targets)
        if model.targets == 1:
            return maps.draw(laws, scores, out[..., 0], final[..., 0])
        for target, own in enumerate(self.normal_scores(final)):
            maps.draw(self.marginal(target), own, out[..., target])
        if model.relations is not None:
            model.relations.enforce(out)

    def at(self, noise: np.ndarray, draws: int | None = None) -> np.ndarray:
        """The responses that this noise gives, in float64. See `draw`."""
        out = np.empty((self.model.replicates, len(self.rows.features), *noise.shape[2:]))
        self.draw(np.ascontiguousarray(noise, np.float32), out, draws)
        return out

    def normal_scores(self, final: np.ndarray) -> Iterator[np.ndarray]:
        """Each of several targets' scores, from the flow's final states."""
        margins = self.model.margins
        for target in range(self.model.targets):
            own = final[..., target]
            if margins is not None:
                own = np.stack([margins[at, target](part) for at, part in enumerate(own)], dtype=np.float32)
            yield own

    def _placing_knots(self) -> Curve:
        """Knots that only place the point masses among the body's values, so the model's own will do."""
        if is_stochastic(self.model, self.options):
            return _IDENTITY
        own = Options(backend="cpu", threads=self.options.threads)
        return RowLaws(self.model, own, self.rows).knots


def _batch(conditions: np.ndarray, draws: int, counters: Counters, noise: np.ndarray | None) -> Batch:
    given = None if noise is None else np.ascontiguousarray(noise, np.float32)
    return Batch(conditions, draws, counters.keys, counters.first_row, counters.first_draw, given)


def _integrate(sampler: Sampler, batch: Batch, targets: int) -> np.ndarray:
    out = np.empty((len(batch.keys), batch.rows, batch.draws, targets), np.float32)
    sampler.draw(batch, out)
    return out


def _folded(knots: Curve, model: Model) -> Curve:
    """Knots that all rows share, and the residual curve, as one curve. That spares each draw a look-up."""
    if knots not in _folded_curves:
        residuals = model.residuals[:, 0]
        values = [residuals[at](knots[at, 0](residuals.knots)) for at in range(model.replicates)]
        _folded_curves[knots] = replace(residuals, values=np.array(values, np.float32))
    return _folded_curves[knots]


_folded_curves: "WeakKeyDictionary[Curve, Curve]" = WeakKeyDictionary()
_shared_knots: "WeakKeyDictionary[Model, dict[tuple[int, bytes], Curve]]" = WeakKeyDictionary()
