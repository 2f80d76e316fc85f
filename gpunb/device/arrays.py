"""An array of NumPy, CuPy or PyTorch, wherever it lies, as NumPy's."""

from typing import Any

import numpy as np


def on_host(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # a PyTorch tensor, perhaps of a type that NumPy lacks
        narrow = array.is_floating_point() and array.element_size() < 4
        array = (array.float() if narrow else array).detach().cpu().numpy()
    return np.asarray(array.get() if hasattr(array, "__cuda_array_interface__") else array)
