# Replays of the held-out recordings. Needs no GPU.
self_repeats: 0
draws: 100
