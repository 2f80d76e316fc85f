"""Against a real scheduler and real workers, on loopback."""

import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import textwrap

import pytest

import gpunb
from gpunb.app.running.dask import connection, worker

pytest.importorskip("distributed")

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
PRETEND = """
from gpunb.app.running.dask import worker
from gpunb.app.running.execution import this_machine
from gpunb.device import Device
seen = tuple(Device('gpu', 'Card', n, uuid) for n, uuid in enumerate({uuids!r}))
this_machine.visible_cards = worker.visible_cards = lambda: seen
"""
TURN = """
import os, time
began = time.time()
time.sleep(2)
card = os.environ.get('CUDA_VISIBLE_DEVICES')
run.add('turn', pandas.DataFrame({'began': [began], 'ended': [time.time()]}), card=card, n=n)
"""


class LocalCluster:
    def __init__(self, launch, folder, wait_until):
        self._launch, self._folder, self._wait = launch, folder, wait_until
        self.workers = {}
        described = folder / "scheduler.json"
        self.scheduler = launch(
            "dask", "scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", described, cwd=folder
        )
        wait_until(lambda: described.exists() and described.read_text().endswith("}"))
        self.address = json.loads(described.read_text())["address"]

    def add_worker(self, uuids=None, nanny="--no-nanny", **env):
        options = [*LOOPBACK, nanny, "--nthreads", 4]
        if uuids is not None:
            preload = self._folder / f"pretend{len(self.workers)}.py"
            preload.write_text(PRETEND.format(uuids=uuids))
            options += ["--preload", preload]
        log = self._folder / f"worker{len(self.workers)}.log"
        with log.open("w") as file:
            process = self._launch(
                "dask", "worker", self.address, *options,
                cwd=self._folder, env=os.environ | env, stderr=file,
            )  # fmt: skip
        self.workers[process.pid] = process
        self._wait(lambda: "Registered to" in log.read_text())


@pytest.fixture
def cluster(launch, tmp_path_factory, wait_until):
    return LocalCluster(launch, tmp_path_factory.mktemp("elsewhere"), wait_until)


def test_a_lost_workers_case_runs_again(
    cluster, invoke, launch, trap, write_case, write_plan, tmp_path
):
    cluster.add_worker()
    cluster.add_worker()
    (tmp_path / "helper.py").write_text("def read(name): return int(open(name).read())")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/number.txt").write_text("7")
    code = f"""
import helper, os
assert not os.path.exists('plan' + '.yaml'), 'the folder is shared'
run.add('read', pandas.DataFrame({{'number': [helper.read(data)]}}))
if n == 2:
{textwrap.indent(trap.code, "    ")}
assert n != 4
"""
    write_case("n = 0\ndata = 'data/number.txt'", code)
    plan = write_plan(matrix={"n": [1, 2, 3, 4]})
    arguments = "run", plan, "--out", "out", "--scheduler", cluster.address
    process = launch("gpunb", *arguments, stdout=subprocess.PIPE)
    cluster.workers[trap.wait_for_kernel().parent().ppid()].kill()
    trap.wait_until_empty()
    output, _ = process.communicate(timeout=180)

    assert (process.returncode, "mine-n=2 lost its worker" in output) == (1, True)
    runs = gpunb.load_runs("out")
    assert sorted(record["parameters"]["n"] for record in runs.records) == [1, 2, 3]
    assert runs.table("read")["number"].tolist() == [7] * 3
    assert ["AssertionError" in why for why in runs.problems.values()] == [True]
    assert "6 of 7 files passed" in invoke("verify", "out").output
    assert invoke(*arguments, "--resume", "--dry-run").output.endswith("1 case would run.\n")
    (tmp_path / "data/number.txt").write_text("8")
    assert invoke(*arguments, "--resume", "--dry-run").output.endswith("4 cases would run.\n")


def test_one_case_at_a_time_on_each_card(cluster, invoke, write_case, write_plan):
    first, second = (f"GPU-{secrets.token_hex(6)}" for _ in "ab")
    for uuids in ([first], [first, second], []):
        cluster.add_worker(uuids)
    write_case("n = 0", TURN)
    plan = write_plan({"base": None, "new": None}, matrix={"n": [1, 2, 3]})
    assert invoke("run", plan, "--out", "out", "--scheduler", cluster.address).exit_code == 0
    turns = gpunb.load_runs("out").table("turn").sort_values("began")
    assert (len(turns), set(turns["card"])) == (6, {first, second})
    assert turns.groupby("n")["card"].nunique().max() == 1  # Variants share their card.
    for _, on_card in turns.groupby("card"):
        assert all(a.ended < b.began for a, b in itertools.pairwise(on_card.itertuples()))


@pytest.mark.parametrize(
    "victim",
    [
        pytest.param("client", marks=pytest.mark.thorough),
        "client, for good",
        pytest.param("scheduler", marks=pytest.mark.thorough),
    ],
)
def test_no_kernel_outlives_the_batch(cluster, launch, trap, write_case, victim):
    cluster.add_worker()
    arguments = "run", write_case("n = 0", trap.code), "--scheduler", cluster.address
    process = launch("gpunb", *arguments, stderr=subprocess.PIPE)
    trap.wait_for_kernel()
    stop = signal.SIGINT if victim == "client" else signal.SIGKILL
    (cluster.scheduler if victim == "scheduler" else process).send_signal(stop)
    _, errors = process.communicate(timeout=90)
    assert process.returncode == {"client": 130, "scheduler": 1}.get(victim, -9)
    assert "Traceback" not in errors
    trap.wait_until_empty()


@pytest.mark.thorough
def test_workers_that_join_or_are_unfit_disturb_nothing(
    cluster, invoke, launch, wait_until, write_case, project, tmp_path, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    copy = shutil.copytree(project / "gpunb", tmp_path / "other/gpunb")
    (copy / "version.py").write_text("__version__ = '0'")
    cluster.add_worker(PYTHONPATH=os.pathsep.join([str(copy.parent), os.getenv("PYTHONPATH", "")]))
    code = f"""
import os, time
assert 'OMP_NUM_THREADS' not in os.environ and os.path.isdir(figures)
os.mkdir({str(tmp_path)!r} + '/' + 'begun')
while not os.path.exists({str(tmp_path)!r} + '/' + 'joined'):
    time.sleep(0.1)
"""
    (tmp_path / "figures").mkdir()
    arguments = "run", write_case("figures = 'figures'", code), "--scheduler", cluster.address
    done = invoke(*arguments)
    assert (done.exit_code, "has other gpunb code" in done.output) == (2, True)

    cluster.add_worker(nanny="--nanny")
    process = launch("gpunb", *arguments, stdout=subprocess.PIPE)
    wait_until((tmp_path / "begun").exists)
    cluster.add_worker()
    (tmp_path / "joined").touch()
    output, _ = process.communicate(timeout=120)
    assert (process.returncode, "passed over" in output, "lost" in output) == (0, True, False)


def test_mistakes_are_named(invoke, write_case, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE", 1)
    write_case("device = 'auto'\ndata = ''")
    with (tmp_path / "large.bin").open("wb") as file:
        file.truncate(worker.MOST_BYTES + 1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        run = "run", "mine.ipynb", "--scheduler", f"127.0.0.1:{deaf.getsockname()[1]}"
        for options, message in [
            ([], "No Dask scheduler answers"),
            (["-p", "device", "gpu:1"], "takes a free card"),
            (["-p", "data", "large.bin"], "Put large data on the workers"),
        ]:
            done = invoke(*run, *options)
            assert (done.exit_code, message in done.output) == (2, True)


@pytest.mark.gpu
def test_two_workers_share_a_real_card(cluster, invoke, write_notebook, write_plan):
    cluster.add_worker()
    cluster.add_worker()
    start = "import gpunb, pandas\nrun = gpunb.start_run('turns', device='gpu')"
    write_notebook("n = 0", start, TURN, "run.finish()")
    plan = write_plan(matrix={"n": [1, 2]})
    assert invoke("run", plan, "--out", "out", "--scheduler", cluster.address).exit_code == 0
    turns = gpunb.load_runs("out").table("turn")
    assert set(turns["card"]) == {gpunb.device_info("gpu").uuid}
    assert turns["ended"].min() < turns["began"].max()
