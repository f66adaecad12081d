"""The hardware and versions behind a result, and the file that records both."""

import json
import os
import platform
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import cpuinfo
import llvmlite.binding as llvm

from follmer import __version__
from follmer.atomic import atomic_write
from follmer.kernels.cpu.threads import available_threads

RESULTS = Path(__file__).parents[1] / "results"

_INSTRUCTION_SETS = ("avx2", "fma", "avx512f", "avx512bf16", "amx-bf16", "neon", "sve", "bf16")
_LIBRARIES = ("numpy", "numba", "llvmlite", "torch", "triton", "onnxruntime")


def describe() -> dict[str, Any]:
    """Nothing here names a host, a user or a path, since results are committed."""
    features = llvm.get_host_cpu_features()
    installed = {found.name: found.version for found in metadata.distributions()}
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "cpu": f"{cpuinfo.get_cpu_info().get('brand_raw', platform.machine())} ({llvm.get_host_cpu_name()})",
        "instruction_sets": [name for name in _INSTRUCTION_SETS if features.get(name)],
        "cores": available_threads(),
        "load": round(os.getloadavg()[0], 1),  # over the last minute, this run included
        "gpu": _gpu(),
        "versions": {"python": platform.python_version(), "follmer": __version__}
        | {name: installed[name] for name in _LIBRARIES if name in installed},
    }


def save_result(name: str, data: Any) -> Path:
    """Write `{"machine": describe(), "data": data}` to results/NAME.json. numpy values become plain ones."""
    path = RESULTS / f"{name}.json"
    text = json.dumps({"machine": describe(), "data": data}, indent=1, default=lambda value: value.tolist())
    RESULTS.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode())
    return path


def _gpu() -> str | None:
    # A run that never imported torch used no GPU.
    torch = sys.modules.get("torch")
    return torch.cuda.get_device_name() if torch and torch.cuda.is_available() else None
