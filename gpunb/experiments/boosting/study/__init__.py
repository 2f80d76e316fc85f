"""What the boosting notebook measures: timed fits of gpunb and Py-Boost on one fold."""

from gpunb.experiments.boosting.study.contenders import ENGINE, peers, sketches_in
from gpunb.experiments.boosting.study.trial import (
    choose,
    constant_loss,
    loss_is_confirmed,
    matches_reference,
    run_trial,
)
from gpunb.experiments.boosting.study.workload import load_workload
