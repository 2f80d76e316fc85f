# A few seconds anywhere.
sizes: [1000, 100000]
max_time: 0.1
