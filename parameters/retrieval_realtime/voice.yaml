# MARS's voice wall-clock benchmark.
corpus: modalities
sizes: [3000]
rate: 30.0
seconds: 30.0
budgets: [0.02]
