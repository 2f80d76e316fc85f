# The vehicle sustained run, with each way of waiting between frames.
corpus: modalities
sizes: [5000]
seconds: 30.0
waits: [spin, sleep]
keepalive: [false, true]
peer_seconds: 0.0
