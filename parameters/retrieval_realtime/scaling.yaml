# MARS's sweep at 60 Hz.
corpus: modalities
sizes: [1000, 5000, 10000, 20000, 50000]
seconds: 15.0
