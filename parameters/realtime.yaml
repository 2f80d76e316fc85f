# Every real-time workload, with the sweeps cut short. It needs a GPU that is otherwise idle.
cases:
  - notebook: retrieval_realtime
    preset: av_demo
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: robot_demo
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: ar_demo
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: voice_demo
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: av
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: robot
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: ar
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: voice
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: av_sustained
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: robot_sustained
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: ar_sustained
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: voice_sustained
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: embodied
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: keepalive
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: keepalive_sustained
    parameters: {device: gpu, seconds: 10.0}
  - notebook: retrieval_realtime
    preset: scaling
    parameters: {device: gpu, seconds: 2.0}
  - notebook: retrieval_realtime
    preset: large
    parameters: {device: gpu, seconds: 2.0}
  - notebook: retrieval_realtime
    preset: episodes
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: ablation
    parameters: {device: gpu, seconds: 2.0}
  - notebook: retrieval_realtime
    preset: speed
    parameters: {device: gpu}
  - notebook: retrieval_realtime
    preset: sample
    parameters: {device: gpu}
