# A few seconds: one experiment between SMs, one within an SM, and one pitfall.
experiments: [scheduler, pipeline, complementarity]
repeats: 4
