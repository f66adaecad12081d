"""How a default fit's time and memory grow with the table. Each size runs in a process of its own.

python -m bench.scaling
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from bench.problems import BOOTSTRAP_PROBLEMS
from bench.report import Record, judged, markdown, publish
from follmer import FollmerRegressor


def measure(rows: int) -> Record:
    X, y, _ = BOOTSTRAP_PROBLEMS["10-D (III)"].draw(rows, np.random.default_rng(0))
    start = time.process_time()
    model = FollmerRegressor(random_state=0, threads=1).fit(X, y)
    fitted = time.process_time()
    model.predict_quantiles(X, [0.05, 0.5, 0.95])
    return {
        "rows": rows,
        "fit": fitted - start,
        "quantiles": time.process_time() - fitted,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


if __name__ == "__main__":
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        records = list(pool.map(measure, (10_000, 100_000, 1_000_000)))
    rows = (
        {
            "rows": f"{found['rows']:,}",
            "fit, CPU seconds": f"{found['fit']:.1f}",
            "three quantiles a row, CPU seconds": f"{found['quantiles']:.2f}",
            "peak MB": judged(found["megabytes"], "{:,.0f}", most=2000),
        }
        for found in records
    )
    publish("scaling", records, markdown("Ten features, on one thread:", rows), "accuracy.md")
