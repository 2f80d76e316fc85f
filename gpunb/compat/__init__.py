"""Keeps the import paths of earlier releases working. Nothing else in gpunb uses them."""

import pkgutil
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each package, its modules that are gone, and where in the package their names are now.
# A name that has changed is written "old=new".
_MOVED = {
    "gpunb": {
        "app.glance": "glance=app.summary.first_tables",
        "comparison.sweeping": "comparison.Sweep",
        "record.reference": "record.recording_of",
    },
    "gpunb.experiments.boosting": {
        "study.charts": "present.learning_chart present.loss_time_charts",
        "study.checks": "study.constant_loss study.loss_is_confirmed study.matches_reference",
        "study.choice": "study.choose",
        "study.reading": "present.reading",
        "study.tables": "present.against_peers present.fold_table",
    },
    "gpunb.experiments.comparison_quality": {
        "charts": "present.live_chart present.trade_off_chart",
        "live_trials": "Laboratory=study.KernelPairs study.run_trials",
        "scores": "present.as_percent present.live_reading present.stored_reading "
        "study.on_changed study.on_unchanged",
        "synthetic_trials": "study.Replay",
    },
    "gpunb.experiments.interference": {
        "kernels.disassembly": "study.check_claims study.disassemble",
        "kernels.nsight": "study.NoCounters collect=study.collect_counters",
        "profile_charts": "present.profiles_chart",
        "study.charts": "present.prediction_chart present.study_chart",
        "study.findings": "present.finding",
        "study.rig": "Rig=study.Runner",
        "study.samples": "study.TABLES present.with_slowdowns",
        "study.scoring": "present.gains present.predictions present.profiles_in "
        "reading=present.describe_trial",
        "study.trial": "study.measure_pairs study.profile_each study.workloads_of",
    },
    "gpunb.experiments.retrieval": {
        "benchmark": "study.Benchmark study.sizes_that_fit",
        "charts": "present.latency_chart present.stage_chart",
        "hits": "Hits Ranking",
        "published": "study.mars_validation",
        "reading": "present.beside_mars present.latency_table present.mars_footnote "
        "present.reading",
    },
    "gpunb.experiments.retrieval.realtime": {
        "charts": "present.graph_chart present.size_chart present.speed_chart present.tail_chart "
        "present.timeline present.varies_graph present.varies_waiting "
        "present.waiting_chart",
        "reading": "present.reading",
        "tables": "present.footprint_table present.growth_table present.quality_table "
        "present.speed_table present.timing_table present.verdict_table "
        "study.ours_are_exact",
    },
    "gpunb.experiments.scheduling": {
        "advice": "Overlap",
        "charts": "present.index_chart",
        "gpus": "Gpu",
        "study.answers": "present.answer present.answers",
        "study.stored": "study.MINE study.cases_in study.trace_into",
        "study.summary": "present.trial_chart",
        "study.trial": "study.run_trial reading=present.trial_reading",
    },
    "gpunb.experiments.timer_accuracy": {
        "charts": "present.cupti_chart present.spin_chart",
        "instruments": "study.cupti_times study.has_pytorch study.other_timers "
        "study.pytorch_workloads study.spinner",
        "reading": "present.cupti_errors present.reading present.spin_errors",
    },
}
_OLD = {f"{home}.{old}": (home, names) for home in _MOVED for old, names in _MOVED[home].items()}


class _OldModules(Loader):
    """Python asks this last, so a module that exists is never replaced."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_package = any(old.startswith(f"{name}.") for old in _OLD)
        return ModuleSpec(name, self, is_package=is_package) if is_package or name in _OLD else None

    def exec_module(self, module: ModuleType) -> None:
        home, names = _OLD.get(module.__name__, ("", ""))
        for old, _, new in (name.rpartition("=") for name in names.split()):
            setattr(module, old or new.rpartition(".")[2], pkgutil.resolve_name(f"{home}.{new}"))


sys.meta_path.append(_OldModules())
