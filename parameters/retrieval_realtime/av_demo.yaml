# A vehicle's perception: 5 to 15 queries in each frame.
seconds: 10.0
queries_per_frame: [5, 15]
modality_shares: [0.0, 0.0, 1.0]
