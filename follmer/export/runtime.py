"""Sampling from an exported graph with ONNX Runtime. Nothing here imports torch, numba or onnx."""

import json
import os
import threading
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from statistics import NormalDist
from types import ModuleType
from typing import Any

import numpy as np

from follmer.engine.container import IMAGE_KINDS
from follmer.engine.limits import MAX_DRAWS, MAX_THREADS, one_of, require_memory, whole_number
from follmer.errors import FollmerError
from follmer.kernels.cpu.threads import available_threads
from follmer.tables.state import from_state

METADATA_KEY = "follmer"
METADATA_FORMAT = 1
_CUDA = "CUDAExecutionProvider"
# Trajectories in one call: a CPU thread's activations stay in its cache, and a GPU is kept busy.
_CPU_CHUNK, _CUDA_CHUNK = 2048, 1 << 20
_ROW_COST = 8  # a row's conditioner takes the room of this many trajectories
_KNOT_DRAWS = 16  # draws from knots that take the room of one trajectory

Arrays = dict[str, np.ndarray]


def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
    try:
        import onnxruntime
    except ImportError as error:
        raise FollmerError(
            f"ONNX Runtime is not installed ({error}); run `pip install onnxruntime`, "
            "or `pip install onnxruntime-gpu` for CUDA"
        ) from None
    onnxruntime.disable_telemetry_events()
    return onnxruntime


class OnnxSampler:
    """Any graph that `export_onnx` wrote, on the device "cpu" or "cuda". Many threads may share one."""

    def __init__(self, path: str | os.PathLike[str], device: str = "cpu", threads: int | None = None) -> None:
        one_of("device", device, ("cpu", "cuda"))
        if threads is not None:
            whole_number("threads", threads, 1, MAX_THREADS)
        # The CPU opens the file first, so that a bad file is not blamed on the GPU.
        self.session = open_session(path, "cpu", threads)
        self.metadata = metadata = _metadata(self.session, path)
        if metadata["kind"] in IMAGE_KINDS:
            raise FollmerError(f"{path} draws images; run it with an onnxruntime session of your own")
        if device == "cuda":
            self.session = open_session(path, device, threads, capture=bool(metadata["fixed"]))
        self.targets = len(metadata["targets"])
        self.noisy_steps = metadata["noisy_steps"]
        self.chunk = _CUDA_CHUNK if device == "cuda" else _CPU_CHUNK * (threads or available_threads())
        self._packing = _KNOT_DRAWS if metadata.get("knots") and device == "cpu" else 1
        tables = {name: np.array(table, np.float32) for name, table in metadata["category_tables"].items()}
        if not metadata["fixed"]:  # the graph holds the tables, and the encoder only reads the columns
            for at, column in enumerate(metadata["encoder"]["categorical"]):
                tables[f"category{at}"] = np.zeros((len(column["levels"]) + 1, 1), np.float32)
        self.encoder = from_state(metadata["encoder"], tables)
        self._bound = _Bound(self.session, device) if metadata["fixed"] else None

    def sample(
        self,
        X: Any,
        n_samples: int = 1000,
        random_state: int | np.random.Generator | None = None,
        noise: np.ndarray | None = None,
        step_noise: np.ndarray | None = None,
    ) -> np.ndarray:
        """float64 (rows, draws, targets), for the same arrays and frames that the model takes.

        `noise` is (rows, draws, targets) and sets the number of draws. `step_noise` is (steps, rows, draws,
        targets). Where they are not given, numpy draws them.
        """
        return self.sample_columns(self._columns(X), n_samples, random_state, noise, step_noise)

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """(rows, 2) for one target: conformal if the model was calibrated, and else between quantiles.

        The response rises with the noise, so the noise ±s gives the quantiles at Φ(±s). A level between two
        of the calibration's takes the higher.
        """
        if self.targets > 1 or self.noisy_steps:
            raise FollmerError("intervals need a graph of one target, whose solver adds no noise")
        if not (isinstance(level, float | np.floating) and 0 < level < 1):
            raise FollmerError(f"an interval takes one level between 0 and 1, not {level!r}")
        columns = self._columns(X)
        signs = np.resize([-1.0, 1.0], (len(next(iter(columns.values()))), 2, 1))
        if not (known := self.metadata.get("calibration")):
            return self.sample_columns(columns, noise=signs * NormalDist().inv_cdf((1 + level) / 2))[..., 0]
        if (at := bisect_left(known["levels"], level - 1e-9)) == len(known["levels"]):
            raise FollmerError(f"the graph's calibration does not reach the level {level:g}")
        (score,) = known["scores"][at]
        last = known["last_knot"]
        ends = self.sample_columns(columns, noise=signs * min(score, last))
        width = np.diff(ends, axis=1)
        rate = np.where(width > 0, width / (2 * last), known["unit"])  # of widening past the last knot
        return (ends + signs * rate * max(score - last, 0)).clip(known["lower"], known["upper"])[..., 0]

    def sample_columns(
        self,
        columns: Arrays,
        n_samples: int = 1000,
        random_state: int | np.random.Generator | None = None,
        noise: np.ndarray | None = None,
        step_noise: np.ndarray | None = None,
    ) -> np.ndarray:
        """As `sample`, from the graph's own inputs: `features` and any `categories`, or `encoded`."""
        rows = len(next(iter(columns.values())))
        if noise is not None and np.ndim(noise) == 3:
            n_samples = np.shape(noise)[1]
        shape = (rows, whole_number("n_samples", n_samples, 1, MAX_DRAWS), self.targets)
        require_memory(rows * shape[1] * self.targets)
        if step_noise is not None and not self.noisy_steps:
            raise FollmerError("step_noise is only for a graph with a stochastic solver")
        noise = _checked("noise", noise, shape)
        step_noise = _checked("step_noise", step_noise, (self.noisy_steps, *shape))
        if not isinstance(random_state, np.random.Generator | None):
            random_state = whole_number("the seed", random_state, 0, 2**64 - 1)
        rng = np.random.default_rng(random_state)

        out = np.empty(shape)
        row_step, draw_step = self.metadata["fixed"] or (
            max(1, self.chunk * self._packing // max(shape[1], _ROW_COST * self._packing)),
            self.chunk * self._packing,
        )
        for row in range(0, rows, row_step):
            feed = {name: values[row : row + row_step] for name, values in columns.items()}
            if "features" in feed:
                feed["features"] = np.ascontiguousarray(feed["features"], np.float64)
            for draw in range(0, shape[1], draw_step):
                place = np.s_[row : row + row_step, draw : draw + draw_step]
                if noise is None or (self.noisy_steps and step_noise is None):
                    # A trajectory's noise is consecutive, so a seed's draws do not depend on the chunk.
                    fresh = rng.standard_normal((*out[place].shape, 1 + self.noisy_steps), np.float32)
                feed["noise"] = fresh[..., 0] if noise is None else noise[place]
                if step_noise is not None:
                    feed["step_noise"] = step_noise[:, *place]
                elif self.noisy_steps:
                    feed["step_noise"] = np.moveaxis(fresh[..., 1:], -1, 0)
                out[place] = self._run(feed)
        return out

    def _columns(self, X: Any) -> Arrays:
        encoder = self.encoder
        if self._bound:
            return {"encoded": encoder.encode(X)}
        if encoder.categorical:
            return dict(zip(("features", "categories"), encoder.raw(X, warn=True), strict=True))
        plain = type(X) is np.ndarray and X.dtype.kind in "biuf"  # converted a chunk at a time
        ready = plain and X.shape[1:] == (len(encoder.names),) == (len(encoder.numeric),)
        return {"features": X if ready else encoder.raw(X)[0]}

    def _run(self, feed: Arrays) -> np.ndarray:
        if self._bound:
            return self._bound.run(feed)
        if self.metadata["graph"] == "sampler":
            return self.session.run(["samples"], feed)[0]
        columns = dict(feed)
        z = columns.pop("noise")
        step_noise = iter(columns.pop("step_noise", ()))
        m = np.zeros_like(z)
        for t, _, a, b, c, s, p, q in self.metadata["table"]:
            (u,) = self.session.run(["u"], {**columns, "z": z, "t": np.array(t)})
            z, m = a * z + b * u + c * m + (s * next(step_noise) if s else 0), p * z + q * u
        return self.session.run(["samples"], {**columns, "z": z, "t": np.array(0.0)})[0]


class _Bound:
    """A fixed-shape graph's inputs and output, at fixed addresses on the device, as a CUDA graph needs."""

    def __init__(self, session: Any, device: str) -> None:
        allocate = import_onnxruntime().OrtValue.ortvalue_from_shape_and_type
        self.session = session
        self.binding = session.io_binding()
        self.lock = threading.Lock()
        # ONNX Runtime keeps a CUDA graph with the thread that captured it, so one thread makes every call.
        self.thread = ThreadPoolExecutor(1) if device == "cuda" else None
        self.inputs = {port.name: allocate(port.shape, np.float32, device) for port in session.get_inputs()}
        self.output = allocate(session.get_outputs()[0].shape, np.float64, device)
        for name, value in self.inputs.items():
            self.binding.bind_ortvalue_input(name, value)
        self.binding.bind_ortvalue_output("samples", self.output)

    def run(self, feed: Arrays) -> np.ndarray:
        return self._run(feed) if self.thread is None else self.thread.submit(self._run, feed).result()

    def _run(self, feed: Arrays) -> np.ndarray:
        """A short chunk is padded with zeros."""
        with self.lock:
            for name, value in self.inputs.items():
                padded = np.zeros(value.shape(), np.float32)
                padded[tuple(map(slice, feed[name].shape))] = feed[name]
                value.update_inplace(padded)
            self.session.run_with_iobinding(self.binding)
            return self.output.numpy()[tuple(map(slice, feed["noise"].shape))].copy()


def open_session(
    path: str | os.PathLike[str], device: str, threads: int | None, capture: bool = False
) -> Any:
    ort = import_onnxruntime()
    if not os.path.isfile(path):
        raise FollmerError(f"there is no ONNX file at {path}")
    if device == "cuda" and _CUDA not in ort.get_available_providers():
        raise FollmerError(
            "CUDA was asked for, but this ONNX Runtime is built without it; "
            "run `pip uninstall onnxruntime`, then `pip install onnxruntime-gpu`"
        )
    if device == "cuda":
        ort.preload_dlls()  # CUDA and cuDNN from pip's packages are not on the loader's path
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or available_threads()
    options.log_severity_level = 4  # its failures are reported below, once
    # TF32, the provider's default, would err by more than the export was checked to.
    cuda = [(_CUDA, {"use_tf32": "0", "enable_cuda_graph": str(int(capture))})] * (device == "cuda")
    no_cuda = (
        "CUDA was asked for, but ONNX Runtime could not start it: it needs a GPU, its driver, CUDA and cuDNN"
    )
    try:
        providers = [*cuda, "CPUExecutionProvider"]
        session = ort.InferenceSession(os.fspath(path), options, providers, enable_fallback=False)
    except Exception as error:  # its errors share no narrower base
        raise FollmerError(f"{no_cuda if cuda else f'cannot load the ONNX file {path}'} ({error})") from None
    if cuda and _CUDA not in session.get_providers():
        raise FollmerError(no_cuda)
    return session


def _metadata(session: Any, path: str | os.PathLike[str]) -> dict[str, Any]:
    metadata = json.loads(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}"))
    if metadata.get("format") != METADATA_FORMAT:
        raise FollmerError(f"{path} was not exported by follmer, or by a version with another format")
    return metadata


def _checked(name: str, noise: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
    if noise is None:
        return None
    noise = np.asarray(noise, np.float32)
    if noise.shape != shape or not np.isfinite(noise).all():
        raise FollmerError(f"{name} must be finite and have shape {shape}; its shape is {noise.shape}")
    return noise
