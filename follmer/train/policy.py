"""Every constant that tunes a fit, with its reason. One instance of each class is in force."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SupportPolicy:
    """Finding a target's point masses, grid and bounds."""

    most_masses: int = 8  # each costs a network output a row, and a little of every draw
    least_ties: int = 3  # rows on one value; fewer cannot be told from a copied row
    tower: float = 3.0  # a point mass has this many times its neighbours' rows
    chance: float = 1e-3  # of so many ties anywhere among the values, if there were no mass
    # Where more than `most_masses` values tower, the data are heaped on round numbers. Then an inner value is
    # modelled only if it holds this share of the rows.
    heaped_share: float = 0.02
    cliff_rows: float = 5.0  # a grid ends where its next value would have had this many rows, and has none
    pile_share: float = (
        0.02  # a grid's end is a point mass if it has this share, and half its neighbour's rows
    )
    finest_grid: float = 1e-4  # of the spread; whole numbers are a grid however fine
    recording_step: float = 0.02  # of the spread; a finer decimal step is only how values were written down
    longest_list: int = 64
    list_rows: float = 5.0  # a value on average, with no value seen only once
    limits: tuple[float, ...] = (1.0, 100.0)  # natural bounds, besides 0, and −1 for values within ±1
    crowding: float = 1.2  # how far off one may lie, in widths of the stretch from the 10th to the 50th value
    share_crowding: float = 3.0  # values that all lie in [0, 1] are very likely shares
    log_reach: float = 3.0  # the widest link is logarithmic up to this many times the largest distance seen
    link_contrast: float = 1.3  # links whose slopes differ by less over the data are the same link
    near_bound: float = 0.4  # values come near one if 2% lie within this share of the median distance
    link_slack: float = 0.005  # a near tie between links; a small table adds `link_doubt` over its rows
    link_doubt: float = 10.0
    isolation: float = 1e3  # a few values this many times further out than all the rest are slips
    isolated_rows: int = 5  # "a few" is this, or one in 200
    least_others: int = 30  # rows off the median that "the rest" must hold


@dataclass(frozen=True)
class TailPolicy:
    """The pooled residual curve, and the tails that continue it."""

    reach: float = 8.0
    knots: int = 1025
    rows: int = 40  # residuals beyond the level where the fitted tail takes over; at most a fifth of them
    shape_rows: float = 3.0  # times √rows: those that the shape is estimated from; at most a third
    shapes: tuple[float, float] = (-0.8, 0.7)  # 0 is Gaussian, −1 a hard edge, and 1/α a power tail
    prior: float = 0.1  # the scale of a Laplace prior on the shape, about 0
    huber: float = 8.0  # a spacing this many times its expected size counts for no more
    bandwidth: float = 0.5  # in scores; finer structure, such as modes, is left to the flow
    gaussian_rows: float = 40.0  # with this many residuals, half of the curve is a straight line
    imputations: int = 4  # rounds of stochastic EM for values that were rounded to a grid
    sample_rows: int = 100_000
    flow_draws: int = 1 << 17  # that measure what the flow does to the tails of several targets
    flow_rows: int = 512
    # The model's typical total may miss the training total by this many standard errors, or by this share of
    # it.
    total_errors: float = 0.5
    total_share: float = 0.015
    heavy_shape: float = 0.1  # without a link, a lighter tail has no say in the total
    shape_changes: tuple[float, float] = (-0.5, 0.05)  # more, and it is not the tail that is at fault
    reshaped_from: float = 1.0  # the score where that change starts
    total_draws: int = 1 << 21
    scenarios: tuple[int, int] = (31, 301)


@dataclass(frozen=True)
class Regularisation:
    """`decay` and `lasso` are in units of √(batch / rows).

    Adam divides a gradient by its spread over batches. After that, √(batch / rows) is the size of the
    gradient that noise alone leaves in the whole table, so one setting suits every size of table.
    """

    name: str
    decay: float
    lasso: float = 0.0
    bins: int = 0  # the most ramps that a column gets
    least_rows: int = 0  # a smaller table could not tell it from the others
    least_features: int = 0
    inputs: int | None = None  # a field reads only this many, from the end of its condition


@dataclass(frozen=True)
class Budget:
    rows: float  # it serves tables with fewer
    batch: int
    rate: float  # relative to the learning rate, which is the field's
    steps: int  # at most
    trial_folds: int
    trial_steps: int


@dataclass(frozen=True)
class ConditionerPolicy:
    """The cross-fitted networks for location and scale, and for point masses."""

    hidden: tuple[int, ...] = (64, 64, 64, 64)
    event_hidden: tuple[int, ...] = (32, 32, 32)
    auxiliary_levels: tuple[float, ...] = (0.2, 0.4, 0.6, 0.8)  # see `event_task`
    folds: int = 8
    # From the most cautious, which wins a tie.
    regularisations: tuple[Regularisation, ...] = (
        Regularisation("smooth", decay=1.5),
        # Among many features, some look useful by chance, and only a stronger lasso keeps them out.
        Regularisation("very sparse", decay=0.1, lasso=2.0, least_features=50),
        Regularisation("sparse", decay=0.1, lasso=0.7),
        Regularisation("exact", decay=0.03),
        Regularisation("coarse ramps", decay=0.1, lasso=1.3, bins=8, least_rows=20_000),
        Regularisation("sparse ramps", decay=0.1, lasso=0.5, bins=128, least_rows=30),
        Regularisation("ramps", decay=0.15, bins=128, least_rows=30),
    )
    favourites: tuple[str, ...] = (
        "sparse",
        "very sparse",
        "sparse ramps",
    )  # tried first, to set the pace for the others
    budgets: tuple[Budget, ...] = (
        Budget(600, 128, 2.0, 8000, 8, 1500),
        Budget(2000, 128, 2.0, 8000, 4, 2000),
        Budget(20_000, 256, 2.0, 6000, 3, 1500),
        Budget(400_000, 256, 2.0, 14_000, 2, 5000),
        Budget(math.inf, 512, 3.0, 16_000, 2, 5000),
    )
    slack: float = 2e-4  # held-out losses this close differ by chance
    round_steps: tuple[int, int] = (20, 500)  # half a pass, within these
    patience: int = 300  # steps, or three passes if that is more
    ramp_budget: int = 768  # over all columns
    least_bins: int = 4  # fewer add nothing to a network's own bends
    sample_rows: int = 20_000
    heavy: float = 6.0  # an unbounded target with a value this many units from its median gets `mean_link`
    target_limit: float = 1e3  # past this a value only drowns the held-out loss; the gradient is the same
    # The rows that chose the regularisation and when to stop flatter their own residuals, by this over their
    # count.
    flattery_rows: float = 6.0
    most_flattery: float = 0.06
    # In a smaller table, log s keeps only the share β of its variation that held-out rows support. The prior
    # on β is exp(−β·steady_rows/rows).
    small_rows: int = 1000
    steady_rows: float = 200.0
    shape_rows: int = 60  # with fewer, all rows share one shape
    interval_levels: tuple[float, float] = (0.8, 0.96)  # where the gain from averaging folds is measured
    relaxed_passes: int = 8
    relaxed_steps: tuple[int, int] = (400, 3000)  # a small table cannot tell two such fits apart
    common_events: float = 0.2  # with more a row, the size of a total is learnt as a function of exposure too


@dataclass(frozen=True)
class FieldPolicy:
    hidden: tuple[int, ...] = (64, 64)
    regularisations: tuple[Regularisation, ...] = (
        Regularisation("unconditional", decay=0.05, inputs=0),
        Regularisation("by location and scale", decay=0.05, inputs=2),
        Regularisation("sparse", decay=0.05, lasso=0.7),
        Regularisation("exact", decay=0.05),
    )
    folds: int = 5
    validation_rows: int = 1000  # validation folds are added until they hold out this many rows between them
    held_examples: int = 8192  # held-out rows repeat, with new times and noise, to at least this many in all
    slack: float = 5e-4
    doubt_rows: float = (
        2.0  # over the rows: what a conditional field must also gain, since a small table misleads
    )
    batch: int = 256
    steps: int = 20_000
    # One target's residuals leave a wide table's field little to learn, slowly. Past this many inputs, it has
    # fewer steps.
    cheap_inputs: int = 30
    round_steps: int = 100
    patience: int = 300


@dataclass(frozen=True)
class StoppingPolicy:
    cut: float = 0.3  # a stall multiplies the rate by this
    cuts: int = 2  # the stall after this many ends the training
    gain: float = 1e-4  # the least relative fall in the loss that counts as progress
    rise: float = 0.003  # a loss this share over its best is rising, and not just level
    diverged: float = 100.0  # times the starting loss
    race_from: float = 0.2  # no trial is dropped before this share of the leader's steps
    race_margin: float = 0.002  # nor while it is within this share of the leader's loss
    gpu_members: int = 64  # the least that "auto" trains on a GPU
    gpu_members_a_thread: int = 3


@dataclass(frozen=True)
class SolverPolicy:
    """Errors are in conditional standard deviations, on average over draws."""

    error: float = 0.01
    # At a sharp edge, a small error moves much probability. So one target's quantiles must also be this near
    # their levels, on average over rows.
    level_error: float = 0.005
    margin: float = 0.8  # rows that were not probed may err a little more
    rows: int = 192
    draws: int = 32
    evaluations: tuple[int, ...] = (
        2,
        3,
        4,
        5,
        6,
        7,
        8,
        9,
        10,
        12,
        14,
        16,
        20,
        24,
        32,
        48,
        64,
        96,
        128,
        192,
        256,
    )
    rounding: float = 1e-3


@dataclass(frozen=True)
class Student:
    rows: int
    steps: int
    rate: float
    # The most allowed: twice the Kullback-Leibler divergence from the folds' mean. It costs at most half as
    # much, relatively, in CRPS.
    divergence: float


@dataclass(frozen=True)
class ShortcutPolicy:
    """The small networks that stand in for the flow and for the folds, where a check allows."""

    knot_counts: tuple[int, ...] = (33, 65, 129, 257)
    spacing_error: float = 0.0035  # from straight lines between knots, in conditional standard deviations
    error: float = 0.0075  # with the generator's own; that leaves room for 1% on other rows
    tail_error: float = 0.012  # of the 0.1% and 99.9% quantiles, relative to their distance from the median
    most_generated: int = 65  # knots; a map that needs more has jumps that a small network would blur
    # Each one's layers and steps.
    generators: tuple[tuple[tuple[int, ...], int], ...] = (((32, 32), 3000), ((64, 64, 64), 6000))
    generator_rows: int = 4096
    hopeless: float = 4.0  # a network this many limits off will not be saved by more training
    ample: float = 10.0  # nor does one this many times closer than its limit need any
    student: Student = Student(rows=40_000, steps=4000, rate=1e-2, divergence=0.005)
    # Where one target is sharply predictable, the folds differ by their noise, which a student need not copy
    # to predict as well. It is tried on a table this large, where the first came this near.
    second_student: Student = Student(rows=100_000, steps=10_000, rate=6e-3, divergence=0.035)
    second_rows: int = 2000
    second_reach: float = 0.15
    held_rows: int = 256
    swapped: float = 0.15  # the share of a synthetic row's columns that come from another row
    rate: float = 1e-2  # a generator's
    batch: int = 128


@dataclass(frozen=True)
class ShockPolicy:
    """Learning how strongly related rows move together."""

    evidence: float = 1.645  # standard errors above independence, under which rows stay independent
    most: float = 0.99  # of a score's variance, that can be shared
    refits: int = 2  # networks that each leave out some periods, to show how a new period's rows err
    left_out: int = 4  # each leaves out one period in this many, as a fold does rows
    terms: int = 8  # of Mehler's series
    extreme: float = 1e-5  # probabilities are held this far from 0 and 1, so that no outlier decides alone


@dataclass(frozen=True)
class ReplicatePolicy:
    """Retraining a bootstrap's replicates."""

    warm_steps: int = 400  # a warm start takes these or `warm_passes`, whichever is longer
    warm_passes: int = 2
    # A warm start k times shorter than the fit has k^rate_power times its rate, and its penalties over
    # k^penalty_power. These give warm replicates the spread of fresh ones.
    rate_power: float = 0.25
    penalty_power: float = 0.5
    checked_rows: int = 256  # held out for each member, only to notice divergence
    diverged: float = 10.0  # a replicate's loss on its own data, over the fit's loss on the same
    tail_draws: int = 1 << 14  # a replicate's tails need not be measured as finely as the fit's


@dataclass(frozen=True)
class DebiasingPolicy:
    """The regression of a bootstrap's residuals. Each term removes some bias, and adds some variance."""

    linear_terms: int = 1000
    curved_terms: int = 256  # of splines, and as many again of products
    rows_a_term: int = 15  # for each of those two kinds
    bins: int = 16  # a spline has half the cube root of the rows, up to this
    interacting_columns: int = 16  # also those that may have a slope in each group
    least_share: float = 0.05  # of the rarer of a column's two values, for it to rank as a treatment
    # Ridge penalties, in independent observations. They matter only where a term is nearly collinear.
    linear_penalty: float = 0.25
    curved_penalty: float = 2.0
    probed_rows: int = 4096
    pairs: int = 16  # of draws, behind a mean of several targets


@dataclass(frozen=True)
class PaperPolicy:
    """What the Deep Bootstrap paper leaves open."""

    # The solver's steps, times √rows. It stops a step short of the data, which shrinks every mean by as much.
    solver_steps: float = 1 / 3
    least_solver_steps: int = 48
    passes: int = 80
    steps: tuple[int, int] = (3000, 100_000)
    round_steps: int = 100
    slack: float = 5e-3  # the last gains in the mean are too small for the held-out loss to show


@dataclass(frozen=True)
class ExtrapolationPolicy:
    """Rows outside a feature's range, or with an unseen category."""

    windows: tuple[float, float] = (0.2, 0.6)  # shares of a range, from its edge, that slopes are taken over
    bend: float = 2.5  # a slope that differs between the windows may go on changing by this many times that
    doubt: float = 0.1  # and any slope by this share of itself
    standard_errors: float = 2.0  # of a regression slope, that even a column with no effect is allowed
    edge_rows: int = 32  # the rows nearest an edge, at which its slope is measured
    level_rows: int = 1024  # at which a category's levels are compared
    probe_rows: int = 4096  # over all columns, so that a wide table takes fewer for each


@dataclass(frozen=True)
class ForecastPolicy:
    """Forward validation."""

    # Shares of the distinct times.
    origins: tuple[float, ...] = (0.5, 0.58, 0.66, 0.73, 0.8, 0.86, 0.91, 0.96)
    many_rows: int = 5000  # a table this large takes every other origin
    steps: int = 1200  # at most, for each origin's network
    least_times: int = 4  # with fewer, time is extrapolated as any other column is
    scored_rows: int = 1000  # after each origin
    # An error counts in inverse proportion to its horizon plus this share of the period, since far errors
    # mostly repeat each other.
    near_horizon: float = 0.05
    recency: float = 4.0  # and in proportion to this power of the share of rows that its network knew
    trend_rows: int = 256
    trend_times: int = 13
    recent: float = 0.3  # the share of the period that the recent trend is taken over
    # Shares of the whole period's trend and of the recent one. The first within `slack` of the best is taken.
    blends: tuple[tuple[float, float], ...] = ((1, 0), (0.5, 0), (0, 0), (0.5, 0.5), (0, 1))
    slack: float = 0.02  # in log likelihood a row
    ridge: float = 0.02  # on how a row's trend depends on its features
    outlier: float = 3.5  # an error counts as at most this many standard deviations
    doubt: float = 0.05  # a trend may change by this share of itself, however steady it has been


@dataclass(frozen=True)
class SoapPolicy:
    beta_1: float = 0.95
    beta_2: float = 0.99
    epsilon: float = 1e-10
    covariance_rate: float = 0.04  # of the running means of the gradient's row and column products
    widest: int = 512  # an eigendecomposition's cost is cubic in a layer's width
    stride: int = 4  # steps between updates of those means, and of the averaged weights
    refresh: int = 100  # steps between eigendecompositions, and those over which the rate first rises


@dataclass(frozen=True)
class Rung:
    hidden: tuple[int, ...]
    steps: int
    least_rows: int = 0  # a smaller table cannot fill it


@dataclass(frozen=True)
class GrowthPolicy:
    """Scores are mean log densities of held-out rows, in nats."""

    rungs: tuple[Rung, ...] = (
        Rung((64, 64, 64, 64), 2500),
        Rung((64, 64, 64, 64), 6000),
        Rung((64, 64, 64, 64), 12_000, least_rows=10_000),
        Rung((96, 96, 96, 96), 10_000, least_rows=20_000),
        Rung((128, 128, 128, 128), 30_000, least_rows=100_000),
    )
    # The angle falls short of the data's by a share `even·U + (1 − even)·U^grading` of the path, so a larger
    # grading puts more times near the data. The first rung tries each.
    gradings: tuple[float, ...] = (2.0, 4.0)
    even: float = 0.2
    pooling: float = 0.05  # what one location and scale for all rows must gain; see `pooling.py`
    least_rows: int = 1000  # fewer cannot tell two fields apart
    most_targets: int = 64  # the score costs an evaluation a target
    judged_rows: int = 3000
    judged_values: int = 24_000  # rows times targets
    density_steps: int = 12
    # A first field whose score is this near a Gaussian's has found nothing to sharpen. One target's pooled
    # residual curve and knots already serve most tables, so it must show more.
    departure: float = 0.06
    lone_departure: float = 0.25
    gain: float = 0.004  # a rung that adds less is the last
    worth: float = 0.015  # over the first field, beyond one standard error, to repay slower draws
    outlier: float = 10.0  # one row's difference in score counts for no more
    batch: int = 512
    lone_batch: int = 256
    rate: float = 1.3  # relative to the learning rate
    # In units of √(batch / rows), as `Regularisation` has it. Decay blurs a sharp law, and few inputs cannot
    # tell the rows apart to learn them by heart. So it is less for a condition of under `decay_inputs`.
    decay: float = 2.0
    decay_inputs: int = 32
    inputs: int = 32  # that the rungs' steps are planned for
    last_share: float = 0.2  # of the best rung's steps and rate, for a last cycle on all the rows


@dataclass(frozen=True)
class RelationPolicy:
    # The rows that chance would have broken an ordering in, and those in which a target leaves its usual
    # value.
    evidence: int = 15
    precision: float = 1e-4  # of a target's spread: an equality that holds this nearly is exact
    digits: float = 1e-6  # of a value: it may have passed through float32, or been written to seven digits
    coarsest: float = 0.2  # of the spread: the largest decimal step that is taken for rounding
    sample_rows: int = 5000
    forms_a_target: int = 16  # elimination can multiply inequalities without end


@dataclass(frozen=True)
class FlowMapPolicy:
    saving: float = 1.6  # a map takes at most one evaluation for this many of the solver's
    least_width: int = 16
    # A field that did not grow was cheap to fit, and so must its map be.
    paths: int = 40_000
    steps: int = 1000
    grown_paths: int = 160_000
    grown_steps: int = 4000
    cycles: int = 2  # of that many steps, at most
    within_reach: float = 1.4  # a map this many limits off gets another cycle
    batch: int = 512
    rate: float = 3e-3
    bend: float = 0.01  # the check is on absolute errors, and so beyond this is the loss


SUPPORT = SupportPolicy()
SHOCKS = ShockPolicy()
TAILS = TailPolicy()
CONDITIONER = ConditionerPolicy()
FIELDS = FieldPolicy()
STOPPING = StoppingPolicy()
SOLVER = SolverPolicy()
SHORTCUTS = ShortcutPolicy()
REPLICATES = ReplicatePolicy()
DEBIASING = DebiasingPolicy()
PAPER = PaperPolicy()
EXTRAPOLATION = ExtrapolationPolicy()
FORECAST = ForecastPolicy()
SOAP = SoapPolicy()
FLOW_MAP = FlowMapPolicy()
RELATIONS = RelationPolicy()
GROWTH = GrowthPolicy()
