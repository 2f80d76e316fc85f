"""What the interference notebook measures: ten experiments, and the predictor's trial on a zoo."""

from gpunb.experiments.interference.gpu.disassembly import check_claims, disassemble
from gpunb.experiments.interference.gpu.nsight import NoCounters, collect_counters
from gpunb.experiments.interference.gpu.stress import Stress
from gpunb.experiments.interference.study.designs import (
    NAMES,
    RECORDED,
    Pairing,
    Product,
    chosen,
    is_original,
)
from gpunb.experiments.interference.study.runner import TABLES, Runner
from gpunb.experiments.interference.study.zoo import (
    Workload,
    check_zoo,
    measure_pairs,
    profile_each,
    workloads_of,
)
