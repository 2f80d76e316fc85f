# The sweep that MARS published, on a GPU.
device: gpu
rounds: 10
