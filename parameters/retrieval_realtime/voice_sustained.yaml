# MARS's voice sustained run.
corpus: modalities
sizes: [10000]
rate: 30.0
seconds: 30.0
budgets: [0.02]
