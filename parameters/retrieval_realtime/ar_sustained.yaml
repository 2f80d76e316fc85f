# MARS's headset sustained run.
corpus: modalities
sizes: [50000]
rate: 90.0
seconds: 30.0
budgets: [0.005]
