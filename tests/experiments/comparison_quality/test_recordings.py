import numpy as np
import pytest

from gpunb.experiments.comparison_quality.recordings import find_recordings, load_recordings, record


def test_saving_keeps_everything(tmp_path):
    frozen = load_recordings("tuning")
    frozen.save(tmp_path / "copy.npz")
    copy = load_recordings(str(tmp_path / "copy.npz"))
    np.testing.assert_array_equal([copy.seconds, copy.clocks], [frozen.seconds, frozen.clocks])
    assert copy.banner() == frozen.banner()
    assert "were not reported as locked" in copy.banner()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a | {"nanoseconds": a["nanoseconds"] + 1}, "checksum"),
        (lambda a: a | {"about": str(a["about"]).replace('ion": 1,', 'ion": 2,')}, "Upgrade"),
        (lambda a: {"vectors": np.ones(3)}, "holds no recordings"),
    ],
)
def test_an_altered_file_is_refused(tmp_path, change, message):
    with np.load(find_recordings("tuning")) as arrays:
        np.savez(tmp_path / "altered.npz", **change(dict(arrays)))
    with pytest.raises(ValueError, match=message):
        load_recordings(str(tmp_path / "altered.npz"))


def test_recordings_are_never_overwritten():
    with pytest.raises(ValueError, match="need a new"):
        record("tuning", 2, "gpu")


@pytest.mark.gpu
def test_recording(tmp_path):
    record(str(tmp_path / "new.npz"), 2, "gpu")
    assert load_recordings(str(tmp_path / "new.npz")).seconds.shape == (2, 8, 300)
