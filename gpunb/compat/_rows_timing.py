_QUALITY = "gpunb.experiments.comparison_quality"

ROWS: dict[str, dict[str, str]] = {
    "gpunb.comparison.sweeping": {"gpunb.comparison": "Sweep"},
    f"{_QUALITY}.charts": {f"{_QUALITY}.present": "live_chart trade_off_chart"},
    f"{_QUALITY}.live_trials": {f"{_QUALITY}.study": "Laboratory=KernelPairs Pair run_trials"},
    f"{_QUALITY}.scores": {
        f"{_QUALITY}.present": "as_percent live_reading stored_reading",
        f"{_QUALITY}.study": "on_changed on_unchanged",
    },
    f"{_QUALITY}.synthetic_trials": {f"{_QUALITY}.study": "Replay"},
}
