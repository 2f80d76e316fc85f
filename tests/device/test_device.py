import dataclasses
import json
import sys
import types

import pynvml
import pytest

import gpunb
from gpunb.device import Device, diagnosis, selection
from gpunb.device.diagnosis import Stack, card_problem, diagnose
from gpunb.device.info import GPU_FIELDS, Monitor

HEALTHY = Stack(driver_cuda=12, cupy_builds=("cupy-cuda12x",), cupy_cuda=12)
CARDS = (
    Device("gpu", "A", 0, "GPU-12345678-aaaa", (9, 0)),
    Device("gpu", "B", 1, "GPU-12ff0000-bbbb", (6, 1)),
)


@pytest.mark.parametrize(
    ("change", "code", "remedy"),
    [
        ({"driver_cuda": None}, "no-driver", "install its driver"),
        ({"driver_cuda": None, "in_container": True}, "container", "--gpus all"),
        ({"driver_status": 100, "in_container": True}, "container", "--gpus all"),
        ({"driver_status": 100, "visible_devices_set": True}, "hidden", "Unset"),
        ({"driver_status": 100}, "no-card", "nvidia-smi"),
        ({"driver_status": 803}, "driver-error", "reboot"),
        ({"driver_cuda": 11}, "driver-too-old", "525"),
        ({"cupy_builds": (), "cupy_cuda": None, "cupy_error": "x"}, "cupy-missing", "cuda12x"),
        ({"cupy_builds": ("cupy-cuda13x",), "cupy_cuda": 13}, "cupy-wrong-cuda", "cuda12x[ctk]"),
        ({"cupy_builds": ("cupy", "cupy-cuda12x")}, "cupy-twice", "uninstall cupy cupy-cuda12x"),
        ({"cupy_error": "x", "nvrtc_error": "x"}, "cupy-broken", "uninstall"),
        ({"cupy_version": "12.2.0"}, "cupy-too-old", "pip install 'cupy-cuda12x==13.6.*'"),
        ({"cupy_error": "x", "numpy_version": "1.26.3"}, "cupy-broken", "[ctk]' 'numpy<2'`"),
        ({"nvrtc_cuda": 13}, "nvrtc-wrong-cuda", "`pip uninstall nvidia-cuda-nvrtc`"),
        ({"nvrtc_cuda": 13, "driver_cuda": 13}, "nvrtc-wrong-cuda", "install 'cupy-cuda13x[ctk]'"),
        ({"nvrtc_error": "x"}, "nvrtc-missing", "cuda-toolkit[nvrtc,cudart]==12.*"),
        ({"bindings_error": "x"}, "bindings-missing", "cuda-bindings==12.*"),
    ],
)
def test_each_fault_has_its_remedy(change, code, remedy):
    problem = diagnose(dataclasses.replace(HEALTHY, **change))
    assert problem.code == code
    assert remedy in problem.remedy


@pytest.mark.parametrize(("loaded", "code"), [((12, 8), None), ((13, 0), "nvrtc-wrong-cuda")])
def test_the_nvrtc_that_cupy_loads_is_the_one_that_counts(monkeypatch, loaded, code):
    library = types.SimpleNamespace(getVersion=lambda: loaded)
    for name in ("cupy", "cupy_backends.cuda.libs.nvrtc", "cuda.bindings.driver"):
        monkeypatch.setitem(sys.modules, name, library)
    monkeypatch.setattr(diagnosis, "_start_driver", lambda: (12, 0))
    monkeypatch.setattr(diagnosis, "installed_cupy_builds", lambda: ("cupy-cuda12x",))
    monkeypatch.setattr(diagnosis, "metadata", types.SimpleNamespace(version=lambda _: "14.0.1"))
    problem = diagnose(diagnosis.inspect_stack.__wrapped__())
    assert (problem and problem.code) == code


def test_a_newer_driver_runs_an_older_cupy():
    assert diagnose(dataclasses.replace(HEALTHY, driver_cuda=13, cupy_version="13.6.0")) is None
    assert card_problem("T4", (7, 5)) is None


@pytest.fixture
def machine(monkeypatch):
    def with_stack(stack):
        monkeypatch.setattr(selection, "inspect_stack", lambda: stack)
        monkeypatch.setattr(selection, "visible_cards", lambda: CARDS)
        monkeypatch.setattr(selection, "_current_ordinal", lambda: 0)

    return with_stack


@pytest.mark.parametrize("name", ["auto", "gpu", "GPU:0", "gpu:12345678", "gpu:GPU-1234"])
def test_choosing_a_card(machine, name):
    machine(HEALTHY)
    assert selection.resolve_device(name) == CARDS[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [("gpu:2", "matches 0"), ("gpu:GPU-12", "matches 2"), ("gpu:1", "Turing"), ("tpu", "must be")],
)
def test_refusing_a_card(machine, name, message):
    machine(HEALTHY)
    with pytest.raises(ValueError, match=message):
        selection.resolve_device(name)


def test_without_a_gpu_auto_says_why_and_gpu_refuses(machine):
    machine(Stack())
    info = gpunb.device_info()
    assert (info.kind, info.problem["code"], info.sm_count) == ("cpu", "no-driver", None)
    assert "No NVIDIA driver" in repr(info)
    with pytest.raises(ValueError, match="No NVIDIA driver"):
        gpunb.device_info("gpu")


def test_auto_warns_when_it_passes_over_a_gpu(machine):
    machine(Stack(driver_cuda=13, cupy_error="No module named 'cupy'"))
    with pytest.warns(UserWarning, match="cupy-cuda13x"):
        assert selection.resolve_device().kind == "cpu"


def test_nvml_falls_back_to_the_bus_and_refusals_are_none(monkeypatch):
    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name in dir(pynvml):
        if name.startswith(("nvmlDevice", "nvmlSystem", "nvmlInit")):
            monkeypatch.setattr(pynvml, name, refuse)
    assert set(Monitor("GPU-1", "0000:01:00.0").describe().values()) == {None}

    pids = [types.SimpleNamespace(pid=pid) for pid in (7, 8, 9)]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByPciBusId", {"0000:01:00.0": 70}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda handle, _: handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda _: 0x25)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: pids)
    known = {k: v for k, v in Monitor("GPU-1", "0000:01:00.0").describe().items() if v is not None}
    assert known == {
        "temperature_celsius": 70,
        "throttle_reasons": ["power cap", "software thermal"],
        "other_processes": 2,
    }


def test_every_field_is_present_and_fit_for_json(device):
    fields = gpunb.device_info(device).to_dict()
    assert json.loads(json.dumps(fields)) == fields
    assert fields.keys() >= {*GPU_FIELDS, "cpu", "python", "packages"}


@pytest.mark.gpu
def test_a_real_card_is_found_again_by_its_uuid():
    info = gpunb.device_info("gpu")
    assert gpunb.device_info(f"gpu:{info.uuid}").pci_bus == info.pci_bus
    assert info.memory_physical_bytes >= info.memory_visible_bytes > info.l2_bytes
    assert gpunb.read_bandwidth().bytes_per_second < info.peak_bytes_per_second
