"""Rates, processes, MPS and `best_sharing`, on the pretend card and with a pretend daemon."""

import _thread
import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import gpunb
from gpunb.experiments.interference import best_sharing, colocate, deployment, two_lanes
from gpunb.experiments.interference.gpu import mps, serving, streams
from gpunb.experiments.interference.gpu.processes import JobFailed, Starter
from gpunb.experiments.interference.gpu.serving import Spell
from gpunb.experiments.interference.gpu.streams import Calls

CONFTEST = str(Path(__file__).with_name("conftest.py"))
JOBS = f"""
import os, pathlib, runpy, sys
def make(seconds=1e-3):
    cupy = sys.modules["cupy"] = runpy.run_path({CONFTEST!r})["pretend_cupy"]()
    sys.modules["cupy.cuda"] = cupy.cuda
    if (folder := pathlib.Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])).is_dir():
        (folder / f"client {{os.getpid()}}").touch()
    return lambda: cupy.cuda.Stream.current().run(seconds)
"""
CONTROL = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY" || exit 1
if [ "$1" = -f ]; then touch up; while [ -e up ]; do sleep 0.02; done; exit; fi
[ -e up ] || exit 1
read command _
case $command in
  get_server_list) echo 1;;
  get_client_list) [ -n "$REFUSES" ] || ls | grep client | cut -d' ' -f2;;
  quit) rm up; echo "$PWD" > "$0.quit";;
esac
"""


@pytest.fixture
def host(tmp_path, monkeypatch):
    """It has the module `jobs`, and MPS. No process may be left on it."""
    (tmp_path / "jobs.py").write_text(JOBS)
    for name in ("control", "server"):
        (program := tmp_path / f"nvidia-cuda-mps-{name}").write_text(CONTROL)
        program.chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    before = set(psutil.Process().children(recursive=True))
    yield tmp_path
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_requests_time_includes_its_wait_and_an_unanswered_one_counts():
    spell = Spell(0, 10, rate=10, seed=0)
    arrivals = spell.arrivals()
    calls = spell.calls(arrivals[:-5] + 0.25)
    waits = np.r_[np.full(95, 0.25), 10 - arrivals[-5:]][arrivals >= 1]
    np.testing.assert_allclose(calls.seconds, waits)
    assert (calls.per_second, calls.unserved) == (9.5, 5)
    busy = Spell(0, 10, None, 0).calls(np.arange(0, 12, 0.5))
    assert (busy.per_second, len(busy.seconds)) == (2, 18)


def test_requests_queue_for_a_job_that_cannot_keep_up(pretend):
    jobs = pretend.work(0.004), pretend.work(0.001)
    found = colocate(*jobs, rates=(2000, None), max_time=0.9, device=pretend.card)
    paced, _ = found.to_frame().to_dict("records")
    assert paced["per_second"] < 280 and paced["p50_seconds"] > 0.008
    assert "fn_a cannot keep up" in " ".join(found.warnings)
    assert "gains" not in repr(found) and "first" not in repr(found)


def test_processes_under_a_private_daemon(pretend, host):
    def from_a_cell():
        import jobs

        return jobs.make(0.004)

    found = colocate("jobs:make", from_a_cell, processes="mps", max_time=0.9, device=pretend.card)
    assert (found.scope, found.notes) == ("two processes under MPS", [])
    assert 0 < found.to_frame()["per_second"][1] < 300
    folder = Path((host / "nvidia-cuda-mps-control.quit").read_text().strip())
    assert folder.name.startswith("gpunb-mps-") and not folder.exists()


def test_clients_that_did_not_join_are_not_called_mps(pretend, host, monkeypatch):
    monkeypatch.setenv("REFUSES", "1")
    found = colocate("jobs:make", "jobs:make", processes="mps", max_time=0.3, device=pretend.card)
    assert found.scope == "two processes that take turns"
    assert "only 0 of 2 processes joined" in found.warnings[0]


@pytest.mark.parametrize(
    ("maker", "error", "message"),
    [
        ("jobs:mak", ValueError, "fn_a names nothing"),
        (lambda: 1 / 0, RuntimeError, "(?s)fn_a failed.*ZeroDivisionError"),
        (lambda: os._exit(3), RuntimeError, "fn_a died. It printed nothing"),
        (lambda: os.abort(), RuntimeError, "fn_a died. Fatal Python error: Aborted"),
        (lambda: sys.exit("No weights."), RuntimeError, "fn_a died. No weights"),
        (lambda lock=threading.Lock(): lock, ValueError, "cannot be sent"),  # noqa: B008
    ],
)
def test_a_job_that_fails_leaves_no_process(pretend, host, maker, error, message):
    with pytest.raises(error, match=message):
        colocate(maker, "jobs:make", processes="mps", device=pretend.card)


def test_a_slow_library_is_imported_once_and_each_job_gets_its_own_variables(
    pretend, host, monkeypatch
):
    (host / "slow.py").write_text(
        "print('imported', file=open(__file__ + '.log', 'a'), flush=True)"
    )
    monkeypatch.setitem(sys.modules, "slow", sys)
    monkeypatch.setattr("gpunb.experiments.interference.gpu.processes._SLOW_IMPORTS", ["slow"])

    def make():
        import jobs
        import slow

        subprocess.run(["touch", f"{slow.__file__}.{os.environ.get(mps.SHARE)}"], check=True)
        return jobs.make()

    with contextlib.closing(Starter(pretend.card)) as starter:
        for percent in (30, 60):
            own = mps.for_the_background(percent)
            with deployment.under_mps({"a": make, "b": make}, starter, own) as jobs:
                assert jobs.slowest() > 0
    assert {path.suffix for path in host.glob("slow.py.*")} == {".log", ".None", ".30", ".60"}
    assert (host / "slow.py.log").read_text() == "imported\n"


def test_a_job_that_dies_is_not_given_an_earlier_ones_crash(pretend, host):
    deaths = {"Aborted": lambda: os.abort(), "printed nothing": lambda: os._exit(3)}
    with contextlib.closing(Starter(pretend.card)) as starter:
        for cause, maker in deaths.items():
            with starter.process("a", maker, {}) as job, pytest.raises(JobFailed, match=cause):
                job.await_job()


def test_a_library_that_breaks_on_import_is_named(pretend, host, monkeypatch):
    (host / "cupy.py").write_text("raise OSError('libcublas is missing')")
    with pytest.raises(RuntimeError, match=r"(?s)died.*libcublas is missing"):
        colocate("jobs:make", "jobs:make", processes="turns", device=pretend.card)


def test_an_interrupt_leaves_no_process(pretend, host, monkeypatch):
    def interrupted(*_):
        _thread.interrupt_main()
        time.sleep(1)

    monkeypatch.setattr(serving, "run_spell", interrupted)
    with pytest.raises(KeyboardInterrupt):
        colocate("jobs:make", "jobs:make", processes="mps", device=pretend.card)


@pytest.mark.parametrize("rates", [(None, None), (100, None)])
def test_jobs_that_hang_end_in_a_message(pretend, monkeypatch, rates):
    monkeypatch.setattr(streams, "HANG_SECONDS", 0.1)
    monkeypatch.setattr(streams, "_PATIENCE", 0.1)
    stuck, calls = threading.Event(), iter(range(10**9))

    def job():
        pretend.work(1e-4)()
        if next(calls) > 20:
            stuck.wait()

    try:
        with pytest.raises(gpunb.DeviceError, match=r"hang together.*cuBLAS workspace"):
            colocate(job, job, rates=rates, device=pretend.card)
    finally:
        stuck.set()


def test_a_graph_that_the_split_did_not_confine(pretend, monkeypatch):
    monkeypatch.setattr("gpunb.experiments.interference.colocation._CONFINED", np.inf)
    monkeypatch.setattr(serving, "replays_a_graph", lambda tenant: tenant.name == "fn_b")
    job = pretend.work(1e-3)
    found = colocate(job, job, sms="split", max_time=0.1, device=pretend.card)
    assert found.sms == (4, 0) and "did not confine fn_b" in found.warnings[0]
    assert "4 + unconfined" in repr(found)


class Scripted:
    """Jobs whose runs give these p99s in turn, and this much work."""

    alone = 0.001

    def __init__(self, tails, work, unserved=0):
        self.tails, self.work, self.unserved = iter(tails), work, unserved

    def slowest(self):
        return 0

    def run(self, spells):
        tail = next(self.tails) if len(spells) == 2 and spells[0].rate else self.alone
        if isinstance(tail, Exception):
            raise tail
        return {
            0: Calls(np.full(9, tail), 0, 0, 9, self.unserved),
            1: Calls(np.array([1 / self.work]), 0, 0),
        }


@pytest.fixture
def scripted(pretend, monkeypatch):
    """Runs `best_sharing` with a limit of 5 ms. `by_share` scripts a last way, from its percent."""

    def way(name, script):
        jobs = Scripted(*script)
        return deployment.Way(name, f"# {name}", lambda: contextlib.nullcontext(jobs))

    def run(by_share=None, shares=None, **ways):
        def with_percent(percent):
            whole = way(f"{percent}%", by_share(percent))
            return whole._replace(percent=percent, with_percent=with_percent)

        listed = [*map(way, ways, ways.values()), *([with_percent(100)] if by_share else [])]
        monkeypatch.setattr(deployment.Ways, "of", lambda *_: listed)
        return best_sharing(print, print, rate=100, p99=0.005, shares=shares, device=pretend.card)

    return run


def test_the_most_work_within_the_limit_wins_once_it_is_confirmed(scripted):
    found = scripted(
        late=([0.009], 90), lucky=([0.004, 0.006], 80), sound=([0.004] * 2, 70), slow=([0.002], 10)
    )
    assert (found.best, found.setup) == ("sound", "# sound")
    assert found.table.query("stage == 'confirmation'")["way"].tolist() == ["lucky", "sound"]
    assert len(found.chart().layer[0].data) == 5 and gpunb.charts.specification(found.chart())
    (run := gpunb.start_run("sharing", device="cpu")).add("ways", found)
    assert run.table("ways").query("is_best")["background_per_second"].tolist() == pytest.approx(
        [70, 70]
    )


@pytest.mark.parametrize(
    ("again", "other_work", "best"),
    [(0.0051, 10, "94%"), (0.0056, 10, "85%"), (0.05, 10, "80%"), (0.0056, 90, "other")],
)
def test_a_way_that_fails_its_confirmation_competes_with_a_smaller_share(
    scripted, again, other_work, best
):
    def by_share(percent):
        return [0.004, again] if percent == 100 else [0.004], percent

    assert scripted(by_share, other=([0.002] * 2, other_work)).best == best
    assert scripted(by_share, shares=[]).best is None  # Shares that were named stay as they are.


def test_a_way_that_breaks_in_its_confirmation_loses_no_other(scripted):
    failure = JobFailed("background failed in its process.\nOutOfMemoryError")
    found = scripted(
        lambda percent: ([0.004, 0.006] if percent == 100 else [failure], percent),
        other=([0.002] * 2, 10),
    )
    assert (found.best, found.warnings) == ("other", ["Not confirmed: 80%. OutOfMemoryError"])


def test_queued_requests_wait_for_those_before():
    np.testing.assert_allclose(serving.queued_seconds(np.array([0, 1, 1, 9.0]), 2), [2, 3, 5, 2])


@pytest.mark.parametrize("load", [0.2, 0.4])
def test_typical_arrivals_give_the_p99_of_the_long_run(load):
    def tail(seconds, seed):
        times = serving.queued_seconds(Spell(0, seconds, 200, 2 * seed).arrivals(), load / 200)
        return np.quantile(times[len(times) // 10 :], 0.99)

    seeds, truth = [serving.typical_seed(200, 2, draw) for draw in range(30)], tail(2000, 0)
    typical, lucky = ([abs(tail(2, s) / truth - 1) for s in each] for each in (seeds, range(30)))
    assert len(set(seeds)) == 30
    assert np.mean(typical) < 0.05 and np.mean(lucky) > 2 * np.mean(typical)


def test_a_way_that_falls_behind_or_fails_does_not_win(scripted):
    failure = JobFailed("urgent failed in its process.\nTraceback\nOutOfMemoryError\n")
    found = scripted(sound=([0.004] * 2, 9), behind=([0.004] * 2, 90, 4), large=([failure], 99))
    assert (found.best, found.warnings) == ("sound", ["Not tried: large. OutOfMemoryError"])


def test_a_slow_background_job_is_given_time_for_some_calls(pretend):
    makers = (lambda: pretend.work(1e-4)), (lambda: pretend.work(0.06))
    options = {"rate": 500, "p99": 1e-9, "seconds": 0.05, "ways": "streams"}
    found = best_sharing(*makers, **options, device=pretend.card)
    assert 5 < found.table["background_per_second"][1] < 20


def test_a_maker_is_not_silently_timed_as_the_job(pretend):
    job = pretend.work(1e-3)
    found = colocate(lambda: (job(), job)[1], job, max_time=0.05, device=pretend.card)
    assert "fn_a returns a function" in found.warnings[0]


def test_it_says_so_if_no_way_keeps_the_limit(scripted):
    found = scripted(late=([0.009], 90))
    assert (found.best, found.setup) == (None, None)
    assert "<svg" in gpunb.charts.to_svg(gpunb.charts.specification(found.chart()))
    assert repr(found).startswith("No way to share keeps a p99 of 5.00 ms")


@pytest.mark.parametrize("largest", [100, 91, 70, 61, 45])
def test_the_share_that_it_finds_does_nearly_the_work_of_the_largest(scripted, largest):
    found = scripted(lambda percent: ([0.004 if percent <= largest else 0.006] * 2, percent))
    assert 0.95 * largest <= int(found.best.rstrip("%")) <= largest
    assert len(found.table) <= (3 if largest == 100 else 8)


def test_no_smaller_share_is_tried_once_another_way_does_as_much(scripted):
    found = scripted(lambda percent: ([0.006], percent), other=([0.002] * 2, 49))
    assert found.table["way"].tolist()[1:] == ["other", "100%", "50%", "other"]


def test_mps_that_refused_is_not_asked_again_for_each_share(scripted):
    def by_share(percent):
        return [mps.NoMps(f"it refused {percent}%")], percent

    found = scripted(by_share, shares=[25, 50], other=([0.002] * 2, 10))
    assert (found.best, found.warnings) == ("other", ["Not tried: MPS, since it refused 100%."])


def test_no_share_is_looked_for_if_the_urgent_job_misses_alone(scripted, monkeypatch):
    monkeypatch.setattr(Scripted, "alone", 0.006)
    found = scripted(lambda percent: ([0.007], percent))
    assert len(found.table) == 2 and "even alone" in found.warnings[0]


def test_the_chart_has_one_mark_for_all_shares_and_rings_the_best(scripted):
    found = scripted(lambda percent: ([0.004 if percent <= 70 else 0.006] * 2, percent))
    points, _, ring, _ = (layer.data for layer in found.chart().layer)
    assert points["kind"].nunique() == 2 and ring["share"].tolist() == [found.best]


def test_a_share_with_no_time_to_spare_wins_only_if_nothing_else_keeps_the_limit(scripted):
    def by_share(roomy):
        return lambda percent: ([0.004 if percent <= roomy else 0.0049] * 2, percent)

    assert [scripted(by_share(roomy)).best for roomy in (50, 0)] == ["50%", "100%"]


def test_it_tries_what_the_host_allows(pretend, host, monkeypatch):
    monkeypatch.setattr(deployment, "job_from", lambda *_: pretend.work(1e-3))
    options = {"rate": 200, "p99": 1e-6, "seconds": 0.1, "shares": [25], "device": pretend.card}
    found = best_sharing("jobs:make", "jobs:make", ways=["streams", "splits", "mps"], **options)
    assert found.table["way"].tolist()[1:] == [
        "two streams",
        "25% of the SMs for the background",
        "MPS, 100% for the background",
        "MPS, 25% for the background",
    ]
    assert "even alone" in found.warnings[0]
    monkeypatch.setattr(deployment, "require_gpu", lambda *_: pretend.card)
    exec(found.table["setup"][2], names := {})
    assert (names["urgent"].sms, names["background"].sms) == (6, 2)
    assert (names["urgent"], names["background"]) == two_lanes(sms=6)
    (host / "nvidia-cuda-mps-server").unlink()
    monkeypatch.setenv("PATH", str(host))
    with pytest.raises(gpunb.DeviceError, match="nvidia-cuda-mps-server is not installed"):
        best_sharing("jobs:make", "jobs:make", ways="mps", **options)


@pytest.mark.gpu
def test_every_way_on_a_card():
    def make():
        import cupy

        x = cupy.ones(2**24, "f4")
        return lambda: x * 2

    found = best_sharing(make, make, rate=500, p99=1, seconds=0.2)
    assert found.best and len(found.table) >= 5, found
    assert (found.table["background_per_second"][1:] > 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rates": 200}, "a pair"),
        ({"rates": (0, None)}, "A rate"),
        ({"rates": (0.1, None)}, "too long"),
        ({"processes": "mig"}, "processes cannot be"),
        ({"processes": "turns", "sms": "split"}, "one process"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        colocate(sys.getrecursionlimit, sys.getrecursionlimit, **options)
