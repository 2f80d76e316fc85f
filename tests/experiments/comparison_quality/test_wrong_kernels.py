import pandas as pd
import pytest

import gpunb
from gpunb.experiments.comparison_quality import present, study, wrong_kernels


def test_the_pytorch_examples_on_a_cpu():
    torch = pytest.importorskip("torch")
    from gpunb.experiments.comparison_quality.wrong_kernels.in_pytorch import EXAMPLES

    torch.manual_seed(0)
    table = study.check_each(EXAMPLES, gpunb.device.resolve_device("cpu")).query("check == 'gpunb'")
    assert table.loc[table["accepted"].ne(table["is_right"]).fillna(True), "message"].tolist() == []


@pytest.mark.gpu
def test_every_wrong_kernel_is_caught_and_no_right_one_refused():
    table = study.check_each(study.examples(), gpunb.device.resolve_device("gpu"))
    ours = table.query("check == 'gpunb'")
    mistaken = ours[ours["accepted"].ne(ours["is_right"]).fillna(True)]
    assert mistaken[["kernel", "message"]].to_numpy().tolist() == []


def test_an_example_that_cannot_run_counts_for_neither_check():
    def broken():
        raise OSError("no compiler")

    chosen = [
        study.Example("same", "NumPy", True, lambda: study.Versions(abs, abs, (-1.0,))),
        study.Example("other", "NumPy", False, lambda: study.Versions(abs, float, (-1.0,))),
        study.Example("unnoticed", "NumPy", False, lambda: study.Versions(abs, float, (1.0,))),
        study.Example("broken", "NumPy", False, broken),
    ]
    table = study.check_each(chosen, gpunb.device.resolve_device("cpu"))
    assert table["accepted"].tolist() == [True, False, True, pd.NA]
    reading = present.checks_reading(table)
    assert "caught 1 of 2 wrong kernels, and refused 0 of 1 right" in reading
    assert "broken (OSError: no compiler)" in reading


def test_a_library_that_cannot_load_its_examples_is_skipped(stand_in, monkeypatch, capsys):
    def examples_in(library):
        if library == "Triton":
            raise AttributeError("module 'triton' has no attribute 'jit'")
        return [library]

    stand_in("triton", "")
    monkeypatch.setattr(wrong_kernels, "pytorch_has_gpu", lambda: True)
    monkeypatch.setattr(wrong_kernels, "_examples_in", examples_in)
    assert study.examples() == ["CuPy", "PyTorch"]
    assert "Triton is skipped" in capsys.readouterr().out
