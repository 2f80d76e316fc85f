# Random vectors with weights from 0.6 to 1, so that nothing can be skipped by its age.
corpus: random
sizes: [2400, 10000, 50000, 1000000]
budgets: [0.001, 0.001, 0.001, 0.005]
oldest_weight: 0.6
hops: [0]
back_to_back: 1000
