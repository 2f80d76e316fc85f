# MARS's robot sustained run.
corpus: modalities
sizes: [10000]
rate: 1000.0
seconds: 15.0
