# A robot's control loop at 1 kHz.
sizes: [10000]
clusters: 150
noise: [0.05, 0.06]
modality_shares: [1.0, 1.0, 1.0]
rate: 1000.0
seconds: 10.0
k: 5
hops: [1]
