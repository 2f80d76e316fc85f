# Every experiment at a size that runs anywhere.
cases:
  - notebook: your_code
  - notebook: retrieval
  - notebook: retrieval
    preset: sample
  - notebook: retrieval_realtime
    preset: small
  - notebook: boosting
  - notebook: interference
    preset: small
  - notebook: scheduling
    preset: small
  - notebook: timer_accuracy
  - notebook: comparison_quality
    preset: small
