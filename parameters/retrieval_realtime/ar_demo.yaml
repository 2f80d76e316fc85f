# A headset's spatial memory.
sizes: [27000]
clusters: 300
noise: [0.12, 0.15]
modality_shares: [0.0, 0.0, 1.0]
rate: 90.0
seconds: 50.0
budgets: [0.005]
k: 20
