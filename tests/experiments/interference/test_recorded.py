"""The analysis and the predictor, on what an H100 really did."""

import pytest
from gpunb.record.reference import recording_of

import gpunb
from gpunb.experiments.interference.study import designs, samples, scoring
from gpunb.experiments.interference.study.findings import finding


@pytest.fixture(scope="module")
def recorded():
    return recording_of("interference").runs


@pytest.fixture(scope="module")
def profiles(recorded):
    return scoring.profiles_in(recorded.table("profiles"))


@pytest.fixture(scope="module")
def gaps(project):
    runs = gpunb.load_runs(*project.glob("data/reference/h100/interference-*.json.gz"))
    assert len({record["device"]["uuid"] for record in runs.records}) == 1
    return samples.agreement(runs.table("samples")).set_index("study")


@pytest.mark.parametrize("study", designs.DESIGNS)
def test_each_effect_is_read_from_the_samples(recorded, study):
    tables = (recorded.table(name).query(f"study == {study!r}") for name in samples.TABLES)
    found = finding(study, *tables)
    assert found.shown and "nan" not in found.text


@pytest.mark.parametrize("study", designs.DESIGNS)
def test_two_runs_on_one_card_agree(gaps, study, request):
    assert gaps["runs"].tolist() == [2] * 10
    assert gaps.at[study, "median_gap"] < 0.01 and gaps.at[study, "largest_gap"] < 0.07
    if study in ("l1", "l2"):
        reason = "at one size, a job's time alone differs between the runs"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert gaps.at[study, "largest_gap"] < 0.05


def test_the_predictor_beats_the_simple_rules(recorded):
    predicted = scoring.predictions(recorded.table("profiles"), recorded.table("pairs"))
    errors = scoring.errors(predicted).pivot(index="method", columns="kind", values="median_error")
    ours, others = errors.loc[scoring.OURS], errors.drop(scoring.OURS).min()
    assert (ours < 0.15).all() and (ours < others / 2).all()


@pytest.mark.parametrize(
    ("workload", "resource"),
    [
        ("matmul", "FP32 and issue slots"),
        ("sum", "memory bandwidth"),
        ("gather", "memory bandwidth"),
    ],
)
def test_a_profile_names_the_resource_that_a_kernel_is_known_for(profiles, workload, resource):
    assert f"It presses most on {resource}" in profiles[workload].in_words()


def test_a_profile_counts_the_kernels_of_a_call(profiles):
    kernels = {"matmul": 1, "gather": 1, "stencil": 4, "softmax": 5}
    assert {name: round(profiles[name].turns) for name in kernels} == kernels
