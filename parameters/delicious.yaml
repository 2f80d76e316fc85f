# The SketchBoost paper's comparison on five folds, and `filter`. Run `gpunb data delicious` first.
cases:
  - notebook: boosting
    preset: delicious
    matrix: {sketch: [full, topk, rand, proj, filter], fold: [0, 1, 2, 3, 4]}
    timeout: 3600
