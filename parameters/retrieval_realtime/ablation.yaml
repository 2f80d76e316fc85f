# What each part of the graph costs, and what it reaches.
corpus: modalities
sizes: [2000, 5000, 10000, 50000]
seconds: 5.0
hops: [2, 0, 1, 3]
graphs: [full, no bridges, no hubs, no graph]
peer_seconds: 0.0
