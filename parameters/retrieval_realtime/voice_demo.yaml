# A voice agent's memory of a conversation.
sizes: [9000]
clusters: 20
noise: [0.15, 0.18]
modality_shares: [0.2, 0.8, 0.0]
rate: 30.0
seconds: 30.0
budgets: [0.02]
k: 15
hop_factor: 0.6
