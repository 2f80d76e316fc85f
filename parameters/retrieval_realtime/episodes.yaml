# The embodied corpus as it grows, searched whole and within the query's episode.
corpus: episodes
noise: [0.05, 0.0]
k: 15
hop_factor: 0.55
sizes: [10000, 100000, 1000000]
budgets: [0.02]
hops: [0]
scopes: [all, episode]
back_to_back: 1000
