# A few seconds anywhere.
sizes: [100, 300]
dim: 24
n_queries: 10
rounds: 1
