_HOME = "gpunb.experiments.interference"

ROWS: dict[str, dict[str, str]] = {
    f"{_HOME}.kernels.disassembly": {f"{_HOME}.study": "check_claims disassemble"},
    f"{_HOME}.kernels.nsight": {f"{_HOME}.study": "NoCounters collect=collect_counters"},
    f"{_HOME}.profile_charts": {f"{_HOME}.present": "profiles_chart"},
    f"{_HOME}.study.charts": {f"{_HOME}.present": "prediction_chart study_chart"},
    f"{_HOME}.study.findings": {f"{_HOME}.present": "finding"},
    f"{_HOME}.study.rig": {f"{_HOME}.study": "Rig=Runner"},
    f"{_HOME}.study.samples": {
        f"{_HOME}.study": "TABLES",
        f"{_HOME}.present": "summarise with_slowdowns",
    },
    f"{_HOME}.study.scoring": {
        f"{_HOME}.present": "gains predictions profiles_in reading=describe_trial"
    },
    f"{_HOME}.study.trial": {f"{_HOME}.study": "Workload measure_pairs profile_each workloads_of"},
}
