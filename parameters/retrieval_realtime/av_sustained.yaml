# MARS's vehicle sustained run.
corpus: modalities
sizes: [5000]
seconds: 30.0
