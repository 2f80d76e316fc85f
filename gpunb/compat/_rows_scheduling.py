_SCHEDULING, _TIMER = "gpunb.experiments.scheduling", "gpunb.experiments.timer_accuracy"

ROWS: dict[str, dict[str, str]] = {
    f"{_SCHEDULING}.advice": {_SCHEDULING: "Overlap"},
    f"{_SCHEDULING}.charts": {f"{_SCHEDULING}.present": "index_chart"},
    f"{_SCHEDULING}.gpus": {_SCHEDULING: "Gpu"},
    f"{_SCHEDULING}.study.answers": {f"{_SCHEDULING}.present": "answer answers"},
    f"{_SCHEDULING}.study.stored": {f"{_SCHEDULING}.study": "MINE cases_in trace_into"},
    f"{_SCHEDULING}.study.summary": {f"{_SCHEDULING}.present": "trial_chart"},
    f"{_SCHEDULING}.study.trial": {
        f"{_SCHEDULING}.study": "run_trial",
        f"{_SCHEDULING}.present": "reading=trial_reading",
    },
    f"{_TIMER}.charts": {f"{_TIMER}.present": "cupti_chart spin_chart"},
    f"{_TIMER}.instruments": {
        f"{_TIMER}.study": "cupti_times has_pytorch other_timers pytorch_workloads spinner"
    },
    f"{_TIMER}.reading": {f"{_TIMER}.present": "cupti_errors reading spin_errors"},
}
