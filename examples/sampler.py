"""Draw from an exported `sampler` graph with only numpy and onnxruntime.

python sampler.py model.onnx conditions.json

conditions.json is a list of rows, such as [{"age": 52, "region": "north"}], with null for a missing value.
A yes/no column takes true or false, and a date takes seconds since 1970.
"""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

DRAWS = 4000

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
about = json.loads(session.get_modelmeta().custom_metadata_map["follmer"])
rows = json.loads(Path(sys.argv[2]).read_text(encoding="utf-8"))

rng = np.random.default_rng(0)
shape = (len(rows), DRAWS, len(about["targets"]))
inputs = {
    "features": np.array([[row[name] for name in about["features"]] for row in rows], np.float64),
    "noise": rng.standard_normal(shape, np.float32),
}
if about["categories"]:
    texts = [["" if row[name] is None else str(row[name]) for name in about["categories"]] for row in rows]
    inputs["categories"] = np.array(texts, object)
if about["noisy_steps"]:
    inputs["step_noise"] = rng.standard_normal((about["noisy_steps"], *shape), np.float32)

(samples,) = session.run(["samples"], inputs)

# One line a row: the 5%, 50% and 95% points of each target.
for points in np.quantile(samples, [0.05, 0.5, 0.95], axis=1).transpose(1, 2, 0):
    print(json.dumps(dict(zip(about["targets"], points.tolist(), strict=True))))
