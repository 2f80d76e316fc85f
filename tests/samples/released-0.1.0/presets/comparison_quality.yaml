# A few seconds anywhere.
self_repeats: 0
sizes: [0.02]
draws: 1
