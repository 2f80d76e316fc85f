# Every experiment at full size. Needs a GPU with 12 GB, and 16 GB of host memory.
# Run `gpunb data delicious` first.
cases:
  - notebook: your_code
    parameters: {device: gpu}
  - notebook: retrieval
    preset: mars
  - notebook: retrieval
    preset: scale
  - notebook: retrieval
    preset: sample
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: av
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: speed
    parameters: {device: gpu}
  - notebook: timer_accuracy
    parameters: {device: gpu}
  - notebook: comparison_quality
    preset: live
  - notebook: comparison_quality
    preset: stored
  - notebook: interference
    preset: paper
  - notebook: interference
    preset: all
  - notebook: scheduling
    preset: all
  - notebook: boosting
    preset: dense
  - notebook: boosting
    preset: delicious
    matrix: {sketch: [full, topk, rand, proj, filter], fold: [0, 1, 2, 3, 4]}
    timeout: 3600
