"""What the notebook measures: fourteen tests of the scheduler, and a trial of the simulator.

`QUESTIONS` maps a test's number to its `Question`. `MINE` is the part of a record that holds the
trace of the user's own scenario.
"""

from gpunb.experiments.scheduling.study.questions import QUESTIONS, chosen
from gpunb.experiments.scheduling.study.random_scenarios import run_trial
from gpunb.experiments.scheduling.study.traces import (
    MINE,
    cases_in,
    simulate_into,
    simulated_cases,
    trace_into,
)
