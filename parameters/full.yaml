# Every experiment at full size. Needs a GPU with 12 GB, and 16 GB of host memory.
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
  - notebook: timer_accuracy
    parameters: {device: gpu}
  - notebook: comparison_quality
    preset: live
  - notebook: comparison_quality
    preset: stored
