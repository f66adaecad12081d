"""Draw from an unrolled graph, which has fixed shapes and takes encoded features, with onnxruntime.

python unrolled.py unrolled.onnx encoded.npy

encoded.npy holds what `load(MODEL).model_.encoder.encode(X)` returns, for any number of rows.
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
about = json.loads(session.get_modelmeta().custom_metadata_map["follmer"])
encoded, (rows, _) = np.load(sys.argv[2]), about["fixed"]
noise_ports = [port for port in session.get_inputs() if port.name != "encoded"]
rng = np.random.default_rng(0)

for start in range(0, len(encoded), rows):
    part = encoded[start : start + rows]
    inputs = {port.name: rng.standard_normal(port.shape, np.float32) for port in noise_ports}
    inputs["encoded"] = np.pad(part, [(0, rows - len(part)), (0, 0)])
    for draws in session.run(["samples"], inputs)[0][: len(part)]:
        points = np.quantile(draws, [0.05, 0.5, 0.95], axis=0).T.tolist()
        print(json.dumps({name: points[at] for at, name in enumerate(about["targets"])}))
