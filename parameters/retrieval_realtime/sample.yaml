# The sentence embeddings that come with gpunb.
embeddings: sample
sizes: [1000]
back_to_back: 200
