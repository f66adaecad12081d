"""Run the solver yourself over an exported `step` graph, with only numpy and onnxruntime.

python step.py step.onnx conditions.json
"""

import json
import os
import re
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime


def spelt(value, levels):
    """The graph matches text exactly, so a value is spelt as the model's own level: 2.0 is 2."""
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(("" if value is None else str(value)).split()))
    alike = (level for level in levels if level.casefold().split() == text.casefold().split())
    return text if text in levels else next(alike, text)


session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
about = json.loads(session.get_modelmeta().custom_metadata_map["follmer"])
rng = np.random.default_rng(0)

for row in json.loads(Path(sys.argv[2]).read_text(encoding="utf-8")):
    columns = {"features": np.array([[row[name] for name in about["features"]]], np.float64)}
    if about["categories"]:
        labels = [spelt(row[column["name"]], column["levels"]) for column in about["encoder"]["categorical"]]
        columns["categories"] = np.array([labels], object)

    # Every solver is this one recurrence. The outputs `velocity` and `score` serve a solver of your own.
    z = rng.standard_normal((1, 4000, len(about["targets"])), np.float32)
    m = np.zeros_like(z)
    for t, _sigma, a, b, c, s, p, q in about["table"]:
        (u,) = session.run(["u"], {**columns, "z": z, "t": np.array(t)})
        z, m = a * z + b * u + c * m, p * z + q * u
        if s:
            z += s * rng.standard_normal(z.shape, np.float32)

    # `samples` is the state in the response's own units, whatever t is.
    (samples,) = session.run(["samples"], {**columns, "z": z, "t": np.array(0.0)})
    points = np.quantile(samples[0], [0.05, 0.5, 0.95], axis=0)
    print(json.dumps({name: points[:, at].tolist() for at, name in enumerate(about["targets"])}))
