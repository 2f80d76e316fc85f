# A few seconds anywhere.
corpus: episodes
sizes: [100, 300]
dim: 64
rate: 200.0
seconds: 0.1
budgets: [0.005]
scopes: [all, episode]
waits: [spin, sleep]
back_to_back: 10
checked: 8
