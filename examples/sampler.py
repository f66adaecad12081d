"""Draw from an exported `sampler` graph with only numpy and onnxruntime.

python sampler.py model.onnx conditions.json

conditions.json is a list of rows, such as [{"age": 52, "region": "north"}], with null for a missing value.
A yes/no column takes true or false, and a date takes seconds since 1970.
"""

import json
import os
import re
import sys
import unicodedata
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

DRAWS = 4000


def key(text):
    """What the spellings of a category share: 2.0 is 2, and neither case nor spacing counts."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text).casefold()


def spelt(values, levels):
    """The graph matches text exactly, so each value is spelt as the model's own level."""
    exact, loose = set(levels), {key(level): level for level in reversed(levels)}
    texts = ["" if value is None else str(value).strip() for value in values]
    return [text if text in exact else loose.get(key(text), text) for text in texts]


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
    columns = about["encoder"]["categorical"]
    texts = [spelt([row[column["name"]] for row in rows], column["levels"]) for column in columns]
    inputs["categories"] = np.array(texts, object).T
if about["noisy_steps"]:
    inputs["step_noise"] = rng.standard_normal((about["noisy_steps"], *shape), np.float32)

samples, unseen = session.run(["samples", "unseen"], inputs)
for row in np.flatnonzero(unseen):
    print(f"warning: row {row + 1} has a category not seen in training", file=sys.stderr)

# One line a row: the 5%, 50% and 95% points of each target.
for points in np.quantile(samples, [0.05, 0.5, 0.95], axis=1).transpose(1, 2, 0):
    print(json.dumps(dict(zip(about["targets"], points.tolist(), strict=True))))
