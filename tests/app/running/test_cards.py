import os
import secrets
import subprocess

import pytest

import gpunb
from gpunb.app.running.execution import this_machine
from gpunb.device import Device

# Locks are for the whole machine, but pytest's workers must agree on the tests' names.
UNIQUE = os.environ.get("PYTEST_XDIST_TESTRUNUID", secrets.token_hex(4))[:8]
CARDS = (
    Device("gpu", "A", 0, f"GPU-12aa{UNIQUE}"),
    Device("gpu", "B", 1, f"GPU-12bb{UNIQUE}"),
    Device("gpu", "C MIG 1g.10gb", 2, f"GPU-cccc{UNIQUE}", is_slice=True),
)


@pytest.fixture
def three_cards(monkeypatch):
    monkeypatch.setattr(this_machine, "visible_cards", lambda: CARDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gpu", "GPU-12"], "matches 2 cards"),
        (["--gpu", "0,1"], "names several cards"),
        (["--gpu", "3"], "matches 0 cards"),
        (["-p", "device", "gpu:GPU-12"], "matches 2 cards"),
        (["--gpu", "0", "-p", "device", "gpu:1"], "Keep one"),
        (["--gpu", "0", "--scheduler", "tcp://127.0.0.1:1"], "Leave out --gpu"),
    ],
)
def test_an_unclear_choice_is_refused(invoke, three_cards, options, message):
    done = invoke("run", "retrieval", *options)
    assert (done.exit_code, message in done.output) == (2, True)


@pytest.mark.parametrize(("gpu", "seen"), [("1", CARDS[1].uuid), ("MIG-cc", f"MIG-cccc{UNIQUE}")])
def test_a_case_sees_only_the_chosen_card(invoke, three_cards, write_notebook, gpu, seen):
    write_notebook("import os", f"assert os.environ['CUDA_VISIBLE_DEVICES'] == {seen!r}")
    assert invoke("run", "mine.ipynb", "--gpu", gpu).exit_code == 0


def test_a_held_card_keeps_others_waiting_and_the_rest_are_free():
    def give_up():
        raise TimeoutError

    with (
        this_machine.holding(CARDS[0], False, give_up),
        this_machine.holding(CARDS[1], False, give_up),
        pytest.raises(TimeoutError),
        this_machine.holding(CARDS[0], False, give_up),
    ):
        pass
    with this_machine.holding(CARDS[0], False, give_up):
        pass


def test_a_slice_is_refused_where_a_whole_card_is_needed():
    with pytest.raises(ValueError, match="is a MIG slice"):
        gpunb.start_run("strict", device=CARDS[2], whole_card=True)


@pytest.mark.gpu
def test_two_batches_take_turns_on_a_real_card(launch, write_notebook, tmp_path):
    card = gpunb.device.resolve_device("gpu")
    code = """
import gpunb, pandas, time
run, began = gpunb.start_run('turns', device='gpu', whole_card=True), time.time()
time.sleep(4)
run.add('turn', pandas.DataFrame({'began': [began], 'ended': [time.time()]}))
run.finish()
"""
    arguments = "gpunb", "run", write_notebook("n = 1", code), "--out", tmp_path / "out"
    batches = [launch(*arguments, "--gpu", gpu, stdout=subprocess.PIPE) for gpu in ("0", card.uuid)]
    assert "Another run has the GPU" in "".join(batch.communicate()[0] for batch in batches)
    runs = gpunb.load_runs(tmp_path / "out")
    assert [record["device"]["uuid"] for record in runs.records] == [card.uuid] * 2
    assert runs.table("turn")["ended"].min() < runs.table("turn")["began"].max()
