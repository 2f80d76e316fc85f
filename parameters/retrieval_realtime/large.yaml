# Large corpora. Ten million need a card of 80 GB, and are skipped on a smaller one.
corpus: modalities
sizes: [50000, 100000, 200000, 500000, 1000000, 10000000]
seconds: 5.0
budgets: [0.005, 0.005, 0.01, 0.02, 0.05, 0.05]
