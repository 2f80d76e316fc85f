# Every experiment at a size that runs anywhere.
cases:
  - notebook: retrieval
  - notebook: retrieval
    preset: sample
  - notebook: timer_accuracy
