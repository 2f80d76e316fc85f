"""What the kernels of `gpu/kernels.cu` compute, in NumPy."""

import numpy as np


def expected_output(function: str, values: np.ndarray, steps: int) -> np.ndarray:
    """The output of the kernel named `function` on `values`, in float64."""
    x = values.astype(np.float64)
    if function == "stream":
        return 2 * x
    if function == "gather":
        scrambled = np.arange(len(x), dtype=np.uint64) * 2654435761 % 2**32
        return x[scrambled * len(x) >> 32]
    for _ in range(steps):
        x = np.cos(x) if function == "cosine" else x * 0.96875 + 0.015625
    return x
