# MARS's robot wall-clock benchmark.
corpus: modalities
sizes: [6000]
rate: 1000.0
seconds: 10.0
