"""Arrays between the host and a card."""

from typing import Any

import numpy as np


def to_host(array: Any) -> np.ndarray:
    """An array of NumPy, CuPy or PyTorch, wherever it lies, as NumPy's."""
    if type(array) is np.ndarray:
        return array
    if hasattr(array, "detach"):  # a PyTorch tensor, perhaps of a type that NumPy lacks
        narrow = array.is_floating_point() and array.element_size() < 4
        array = (array.float() if narrow else array).detach().cpu().numpy()
    return np.asarray(array.get() if hasattr(array, "__cuda_array_interface__") else array)


def to_card(array: np.ndarray) -> Any:
    """On the current card. `cupy.asarray` would keep a pinned copy of it all on the host."""
    import cupy

    by_columns = array.flags.f_contiguous or array.strides[0] < array.strides[-1]
    laid_out = np.ascontiguousarray(array.T if by_columns else array, array.dtype.name)
    uploaded = cupy.empty(laid_out.shape, laid_out.dtype)
    uploaded.set(laid_out)
    return uploaded.T if by_columns else uploaded
