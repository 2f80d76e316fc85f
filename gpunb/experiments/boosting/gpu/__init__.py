"""The CUDA kernels that train and predict, and the code that launches them."""
