# The fourteen tests, and the simulator on random scenarios.
device: gpu
random_scenarios: 500
