# MARS's vehicle wall-clock benchmark.
corpus: modalities
seconds: 10.0
waits: [spin, sleep, rehearse]
