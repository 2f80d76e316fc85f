# From searches bound by launches to searches bound by memory.
device: gpu
sizes: [2400, 10000, 50000, 1000000]
rounds: 10
