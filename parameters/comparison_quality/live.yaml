# Live comparisons on a GPU: 320 of unchanged code, and 232 of altered code.
device: gpu
self_repeats: 40
dose_repeats: 4
build_repeats: 2
draws: 0
