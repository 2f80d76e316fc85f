# A few seconds anywhere.
sketch: full,proj
n_estimators: 5
peer_trees: 0
