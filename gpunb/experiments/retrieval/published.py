"""MARS's own figures, from github.com/antonellof/MARS at commit 01a0829."""

import pandas as pd

from gpunb.experiments.retrieval.request import STAGES

RECALL_NOTE = (
    "MARS's recall is not like for like. It is one query's overlap with plain cosine, which "
    "ignores the decay that MARS applies, and it dates from a top-K kernel that lost a fifth of "
    "the rows."
)

# N, milliseconds for each stage and in all, queries per second, recall@10
_VALIDATION = [
    (1_000, 0.014, 0.010, 0.564, 0.095, 0.684, 1463, 1.0),
    (2_000, 0.016, 0.009, 0.505, 0.097, 0.627, 1596, 0.9),
    (4_000, 0.017, 0.008, 0.412, 0.085, 0.522, 1917, 0.8),
    (8_000, 0.028, 0.008, 0.803, 0.088, 0.927, 1079, 0.8),
    (16_000, 0.061, 0.008, 0.803, 0.085, 0.957, 1045, 0.6),
]


def mars_validation() -> pd.DataFrame:
    """Mean CUDA-event seconds at D = 768, K = 10 and two hops, without transfers."""
    times = [*STAGES, "total"]
    table = pd.DataFrame(_VALIDATION, columns=["n", *times, "qps", "recall"])
    table[times] /= 1e3
    return table.assign(source="published", device="A100X 80GB", recall_note=RECALL_NOTE)
