# MARS's headset wall-clock benchmark.
corpus: modalities
sizes: [20000]
rate: 90.0
seconds: 50.0
budgets: [0.005]
