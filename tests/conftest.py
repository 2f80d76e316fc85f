import gc
import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, settings

from gpunb.cuda.compiler import SM75_VARIABLE
from gpunb.device import host_memory, peers, resolve_device

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")
os.environ["GPUNB_RAISE_FAULTS"] = "1"  # A summary would otherwise go on, with a note.
STARTUP = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), STARTUP]))


def pytest_addoption(parser):
    parser.addoption(
        "--sm75", action="store_true", help="run gpunb's kernels from their PTX for sm_75 (a T4)"
    )


def pytest_configure(config):
    if config.getoption("--sm75"):
        if problem := resolve_device().problem:  # Skipped tests would pass for a result.
            raise pytest.UsageError(f"--sm75 needs a GPU. {problem}")
        os.environ[SM75_VARIABLE] = "1"


def pytest_report_header(config):
    return ["kernels: PTX for sm_75"] if config.getoption("--sm75") else []


def pytest_collection_modifyitems(items):
    """An install takes minutes. Started last, it would leave the other workers idle."""
    items.sort(key=lambda item: item.get_closest_marker("install") is None)
    gc.freeze()  # Otherwise each collection of garbage walks every library and every test.
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := resolve_device().problem):
        pytest.skip(f"no usable GPU ({problem.code})")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def project():
    return Path(__file__).parents[1]


@pytest.fixture
def outside_data():
    if not os.environ.get("GPUNB_TEST_DATA"):
        pytest.skip("GPUNB_TEST_DATA does not name a folder of third-party data")
    return Path(os.environ["GPUNB_TEST_DATA"])


@pytest.fixture(scope="session", autouse=True)
def heeded_interrupts():
    """A shell's background job ignores SIGINT, and so would the processes that tests interrupt."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(autouse=True)
def runs_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUNB_RUNS", str(tmp_path / "runs"))
    return tmp_path / "runs"


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Installs a module from its source, in place of any real one. No note has been printed yet."""
    (folder := tmp_path / "stand-ins").mkdir()
    monkeypatch.syspath_prepend(folder)

    def forget():
        importlib.invalidate_caches()
        peers._import_failure.cache_clear()
        peers._print_once.cache_clear()

    def install(name, source):
        (folder / f"{name}.py").write_text(source)
        monkeypatch.setitem(sys.modules, name, None)  # so that it is undone, loaded before or not
        del sys.modules[name]
        forget()

    forget()
    yield install
    forget()


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Puts the process in the cgroup `path`, whose hierarchy is `files` by their paths."""

    def enter(files, path="/", version=2, mounted="/"):
        top, proc = tmp_path / "cgroup", tmp_path / "proc"
        for name, content in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{content}\n")
        line, kind = ("0:", "cgroup2") if version == 2 else ("0::/\n4:memory", "cgroup")
        proc.mkdir()
        (proc / "cgroup").write_text(f"{line}:{path}\n")
        (proc / "mountinfo").write_text(f"9 1 0:3 {mounted} {top} ro shared:4 - {kind} cgroup rw\n")
        monkeypatch.setattr(host_memory, "PROC", proc)

    return enter


@pytest.fixture
def write_notebook(tmp_path):
    """The first cell is tagged as the parameters cell."""

    def write(*sources, name="mine.ipynb"):
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        cells[0].metadata.tags = ["parameters"]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def write_nvbench():
    """Writes {axis value: samples, or None if skipped} as NVBench does, with its sample files."""

    def summary(tag, **data):
        kinds = {str: "string", int: "int64", float: "float64"}
        data = [{"name": k, "type": kinds[type(v)], "value": str(v)} for k, v in data.items()]
        return {"tag": tag, "data": data}

    def summaries(path, place, samples, clocks):
        ordered = np.sort(samples)
        shares = {"min": 0, "q1": 0.25, "median": 0.5, "q3": 0.75, "max": 1}
        times = {key: ordered[int(p * (len(ordered) - 1) + 0.5)] for key, p in shares.items()}
        times |= {"mean": samples.mean(), "stdev/absolute": samples.std(ddof=1)}
        times["stdev/relative"] = times["stdev/absolute"] / times["mean"]
        times["iqr/absolute"] = times["q3"] - times["q1"]
        times["iqr/relative"] = times["iqr/absolute"] / times["median"]
        for key, value in times.items():
            yield summary(f"nv/cold/time/gpu/{key}", value=float(value))
        yield summary("nv/cold/sample_size", value=len(samples))
        yield summary("nv/cold/sm_clock_rate/mean", value=float(clocks.mean()))
        for kind, tag, values in (("bin", "times", samples), ("freqs-bin", "freqs", clocks)):
            name = f"{path.name}-{kind}/{place}.bin"
            (path.parent / name).parent.mkdir(exist_ok=True, parents=True)
            values.astype("<f4").tofile(path.parent / name)
            yield summary(f"nv/json/{kind}:nv/cold/sample_{tag}", filename=name, size=len(values))

    def write(path, samples_by_value, clocks=None, card="Card"):
        states = []
        for place, (value, samples) in enumerate(samples_by_value.items()):
            axis = {"name": "Case", "type": "string", "value": value}
            state = {"name": f"Device=0 Case={value}", "device": 0, "axis_values": [axis]}
            state |= {"is_skipped": samples is None, "summaries": None}
            if samples is not None:
                hertz = clocks[value] if clocks else np.full(len(samples), 1.8e9)
                state["summaries"] = list(summaries(path, place, samples, hertz))
            states.append(state)
        values = [{"input_string": v, "description": "", "value": v} for v in samples_by_value]
        axes = [{"name": "Case", "type": "string", "flags": "", "values": values}]
        document = {
            "meta": {"version": {"json": {"major": 1, "minor": 0, "patch": 0, "string": "1.0.0"}}},
            "devices": [{"id": 0, "name": card}],
            "benchmarks": [{"name": "copy", "devices": [0], "axes": axes, "states": states}],
        }
        path.write_text(json.dumps(document))
        return path

    return write


@pytest.fixture
def run_notebook(tmp_path):
    """Executes a notebook in a kernel of its own, and gives the path of the result."""

    def run(notebook, preset, **parameters):
        import papermill

        executed = tmp_path / notebook.name
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GPUNB_CASE", "{}")  # As in a batch, charts get no pictures here.
            papermill.execute_notebook(
                notebook,
                executed,
                yaml.safe_load(preset.read_text()) | parameters,
                cwd=tmp_path,
                progress_bar=False,
                request_save_on_cell_execute=False,
            )
        return executed

    return run


class Repository:
    """A real git repository, whose commits all have the same date."""

    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments):
        who = "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"
        env = os.environ | {"GIT_COMMITTER_DATE": "1700000000 +0000"}
        argv = ["git", *who, *arguments]
        return subprocess.check_output(argv, cwd=self.path, env=env, text=True).strip()

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)

    def commit(self, files, message="A change"):
        self.write(files)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", message)
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """It is the current folder."""
    made = Repository(tmp_path / "a project")
    monkeypatch.chdir(made.path)
    return made


class LiveKernel:
    """A kernel with a person at it. A cell's id is sent along, as JupyterLab does, if `has_ids`."""

    def __init__(self, folder):
        from jupyter_client.manager import start_new_kernel

        self.has_ids = True
        self._manager, self._client = start_new_kernel(cwd=str(folder))

    def run(self, source, cell_id=None, *, may_fail=False, interrupt=False, **metadata):
        """Returns what the cell shows, as text. With `interrupt`, it is stopped once it prints."""
        content = {"code": source, "silent": False, "store_history": True, "allow_stdin": True}
        metadata |= {"cellId": cell_id or source} if self.has_ids else {}
        request = self._client.session.msg(
            "execute_request", content | {"stop_on_error": False}, metadata=metadata
        )
        self._client.shell_channel.send(request)
        shown = []
        while (message := self._client.get_iopub_msg(timeout=120)) is not None:
            output = message["content"]
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            if output.get("execution_state") == "idle":
                break
            assert may_fail or interrupt or "traceback" not in output, "\n".join(
                output["traceback"]
            )
            shown += [output.get("text", ""), output.get("data", {}).get("text/plain", "")]
            shown += output.get("traceback", [])
            if interrupt and output.get("text"):
                self._manager.interrupt_kernel()
        return "\n".join(filter(None, shown))

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)


@pytest.fixture
def live_kernel(tmp_path, runs_folder):
    kernel = LiveKernel(tmp_path)
    kernel.run("import gpunb; gpunb.charts.can_draw = lambda: False")  # Pictures are slow.
    yield kernel
    kernel.close()


@pytest.fixture
def command():
    def run(*arguments, module="gpunb", **options):
        argv = [sys.executable, "-m", module, *map(str, arguments)]
        return subprocess.run(argv, capture_output=True, text=True, timeout=300, **options)

    return run
