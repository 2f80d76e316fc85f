"""The kernels of the index, and the code that launches them."""
