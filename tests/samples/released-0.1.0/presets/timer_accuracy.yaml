# A few seconds anywhere.
durations: [1.0e-5]
copy_sizes: [16]
matrix_sizes: [512]
max_time: 0.1
