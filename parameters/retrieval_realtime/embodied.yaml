# An image should recall the text and the audio of its episode.
corpus: episodes
noise: [0.05, 0.0]
k: 15
hop_factor: 0.55
sizes: [3600]
rate: 15.0
seconds: 30.0
budgets: [0.02]
