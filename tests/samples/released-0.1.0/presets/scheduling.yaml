# A few seconds: one test of the queue, one of the order, and one of a resource.
tests: ["3", "7", "12"]
random_scenarios: 5
