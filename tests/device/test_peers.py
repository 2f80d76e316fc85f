import pytest

from gpunb.device.peers import can_import, pytorch_has_gpu, skipping
from gpunb.errors import CheckFailed, InputError

TORCH = """
import types
__version__ = "2.1.1+cpu"
cuda = types.SimpleNamespace(is_available=lambda: {})
"""


def test_a_peer_that_is_absent_needs_no_note(stand_in, capsys):
    assert not can_import("Absent", "a_module_that_nobody_has")
    assert capsys.readouterr().out == ""


def test_a_peer_that_fails_to_load_is_tried_and_noted_once(stand_in, capsys):
    stand_in("broken", "print('loading')\nraise OSError('no libcudart')")
    assert [can_import("Broken", "broken") for _ in range(2)] == [False, False]
    assert capsys.readouterr().out.splitlines() == [
        "loading",
        "Broken is skipped, as it cannot run here: OSError: no libcudart",
    ]


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_pytorch_without_a_gpu_gets_a_note(stand_in, capsys, has_gpu):
    stand_in("torch", TORCH.format(has_gpu))
    assert pytorch_has_gpu() == has_gpu
    assert ("version 2.1.1+cpu finds no GPU" in capsys.readouterr().out) != has_gpu


def test_a_bare_assertion_is_explained_by_its_line(stand_in, capsys):
    stand_in("strict", "def time(mode):\n    assert mode in ['min', 'max']")
    with skipping("Strict"):
        __import__("strict").time("all")
    assert "AssertionError: assert mode in ['min', 'max']" in capsys.readouterr().out


@pytest.mark.parametrize("error", [InputError, CheckFailed, KeyboardInterrupt])
def test_refusals_failed_checks_and_interrupts_are_not_skipped(error):
    with pytest.raises(error), skipping("A peer"):
        raise error
