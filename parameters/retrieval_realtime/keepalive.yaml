# The vehicle wall-clock benchmark, with each way of waiting between frames.
corpus: modalities
seconds: 10.0
waits: [spin, sleep]
keepalive: [false, true]
peer_seconds: 0.0
