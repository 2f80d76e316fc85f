# The 1,200 sentence embeddings that come with gpunb.
embeddings: sample
sizes: [300, 600]
