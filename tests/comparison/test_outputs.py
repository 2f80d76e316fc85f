"""The check of outputs: wrong code fails it, and right code passes."""

import collections
import dataclasses
import itertools
import types

import numpy as np
import pytest

import gpunb
from gpunb.comparison import difference


@pytest.fixture
def xp(device):
    return gpunb.device.resolve_device(device).xp


@pytest.fixture
def normal(xp):
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="float32": xp.asarray(rng.standard_normal(shape).astype(dtype))


@pytest.fixture
def checked(device):
    """Gives the warnings of a comparison that passes, as one text."""

    def run(base, new, **options):
        options = {"check": True, "device": device, "max_time": 0.02} | options
        return " ".join(gpunb.compare(base, new, **options).warnings)

    return run


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.device("cuda" if device == "gpu" else "cpu"):
        yield torch


@pytest.mark.parametrize("size", [100, 5000])
@pytest.mark.parametrize("kind", ["float32", "int32"])
def test_an_old_answer_in_fresh_memory_does_not_pass(xp, device, checked, size, kind):
    x = xp.arange(size, dtype=kind)

    def half():
        out = xp.empty_like(x)
        xp.add(x[: size // 2], 1, out=out[: size // 2])
        return out

    x + 1
    with pytest.raises(gpunb.CheckFailed):
        checked(lambda: x + 1, half)
    case = {"base": lambda: x + 1, "half": half}
    with pytest.raises(gpunb.CheckFailed, match="half at"):
        gpunb.sweep(lambda: case, baseline="base", check=True, device=device, max_time=0.02)


def test_destroying_a_shared_array_does_not_pass(xp, normal, checked):
    x = normal(999)
    held, before = types.SimpleNamespace(arrays={"x": x}), x.copy()

    def zero():
        held.arrays["x"].fill(0)
        return xp.zeros_like(held.arrays["x"])

    with pytest.raises(gpunb.CheckFailed, match=r"New changes held.arrays\['x'\]"):
        checked(lambda: xp.maximum(x, 0), zero)
    with pytest.raises(gpunb.CheckFailed):
        checked(lambda: xp.maximum(x, 0, out=x), lambda: x.copy())
    assert bool((x == before).all())


def test_a_shared_array_that_is_filled_once_stays_filled(xp, checked):
    table, is_ready = xp.zeros(5), []

    def lookup():
        if not is_ready:
            table.fill(3)
            is_ready.append(True)
        return table * 2

    assert "changes" not in checked(lambda: lookup(), lambda: lookup())
    assert table.tolist() == [3] * 5


@pytest.mark.parametrize("calls", [1, 10])
def test_being_right_only_at_first_does_not_pass(normal, checked, calls):
    x, count = normal(99), itertools.count()
    with pytest.raises(
        gpunb.CheckFailed, match="second call" if calls == 1 else "after the timing"
    ):
        checked(lambda: x * 2, lambda: x * (2 if next(count) < calls else 3))


def test_an_accumulator_passes_with_at_most_a_warning(xp, checked):
    first, second, step = xp.zeros(3), xp.zeros(3), itertools.count()
    warned = checked(lambda: first.__iadd__(1), lambda: second.__iadd__(1 + (next(step) > 5)))
    assert "Base's own output changes" in warned


def test_a_narrow_type_needs_a_tolerance(xp, checked):
    x = xp.ones(5, "float32")
    with pytest.raises(gpunb.CheckFailed, match="is float16, where base gives float32"):
        checked(lambda: x, lambda: x.astype("float16"))
    checked(lambda: x, lambda: x.astype("float16"), rtol=1e-5)
    checked(lambda: x.astype("float64"), lambda: x + 0)
    checked(lambda: x.astype("int64"), lambda: x.astype("int8"))


def test_default_tolerances_follow_the_type_and_the_magnitude(xp, normal):
    a, b, x = normal(32, 8192), normal(8192, 32), normal(9999, dtype="float16")
    assert not difference(lambda: a @ b, lambda: a[:, ::2] @ b[::2] + a[:, 1::2] @ b[1::2])
    assert not difference(lambda: x * 3 + 1, lambda: (x.astype("float32") * 3 + 1).astype(x.dtype))
    assert not difference(lambda: (x, None), lambda: (x + 0, None))
    tiny, masked = xp.full(2**16, 1e-6, "float32"), xp.where(a > 0, a, np.float32(-1e30))
    for base, new in [
        (lambda: a @ b, lambda: a[:, 1:] @ b[1:]),
        (lambda: a, lambda: a.astype("float16").astype("float32")),
        (lambda: tiny, lambda: tiny * 0),
        (lambda: masked, lambda: xp.where(a > 0, a * 1.01, masked)),
        (lambda: (x, None), lambda: (x, x)),
    ]:
        assert difference(base, new)
    assert "on average" in difference(lambda: x, lambda: x * np.float16(1.004))


@pytest.mark.parametrize("kind", ["float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("seed", range(5))
def test_the_defaults_are_never_stricter_than_isclose_and_explicit_ones_are_it(kind, seed):
    rng = np.random.default_rng(seed)
    wanted = (rng.standard_normal(200) * 10.0 ** rng.integers(-9, 4, rng.choice([1, 200]))).astype(
        kind
    )
    got = wanted + 0.99 * rng.choice([-1, 1], 200) * (1e-8 + 1e-5 * abs(wanted).astype(float))
    assert not difference(lambda: wanted, lambda: got)
    for given in ({"rtol": 1e-5}, {"atol": 1e-8}, {"rtol": 0}, {"atol": 0}, {"rtol": 1e-3}):
        for values in (got, wanted + 2 * (got - wanted)):
            fault = difference(lambda: wanted, lambda values=values: values, **given)
            assert (not fault) == np.allclose(values, wanted.astype(values.dtype), **given)


def test_a_failure_says_how_large_how_many_and_where(xp):
    wanted = xp.asarray([[1.0, 100.0], [0.5, 4.0]])
    fault = difference(lambda: wanted, lambda: xp.asarray([[1.5, 103.0], [0.5, 4.0]]))
    assert "2 of 4 values of the output differ; at (0, 0), base gives 1.0 and new 1.5" in fault
    assert "absolute error is 3 (at (0, 1), base gives 100.0 and new 103.0)" in fault
    assert "largest relative error 0.5" in fault


def test_a_reference_so_small_that_zeros_would_pass_is_pointed_out(xp, checked):
    x = xp.full(9, 1e-12)
    assert "zeros would pass" in checked(lambda: x * 1, lambda: x * 0)


def test_work_in_place_needs_no_setup(xp, normal, device, checked):
    x, seen = xp.asarray([1.0, 2.0, 3.0]), []

    def in_place(values):
        seen.append(float(values[0]))
        values *= 2
        return values

    assert "Only one of the functions changes inputs[0]" in checked(
        lambda v: v * 2, in_place, inputs=(x,)
    )
    seen.clear()
    gpunb.measure(in_place, inputs=(x,), device=device, mode="batch", max_time=0.02)
    assert (set(seen), x.tolist()) == ({1.0}, [1, 2, 3])


def test_inputs_that_base_writes_to_are_outputs(xp, normal, checked):
    inputs = {"x": normal(50), "out": xp.zeros(50, "float32")}, 2

    def scale(arrays, factor, end=None):
        xp.multiply(arrays["x"][:end], factor, out=arrays["out"][:end])

    checked(scale, scale, inputs=inputs)
    with pytest.raises(gpunb.CheckFailed, match=r"1 of 50 values of the inputs\[0\]\['out'\]"):
        checked(scale, lambda arrays, factor: scale(arrays, factor, -1), inputs=inputs)


def test_each_side_is_checked_on_its_own_copies_with_the_same_strides(normal, checked):
    x, seen = normal(6, 8)[1:, ::2].T, {}

    def noting(name):
        return lambda a, b: seen.setdefault(name, (a, b))[0] + 0

    checked(noting("base"), noting("new"), inputs=(x, x))
    (a, b), (c, _) = seen.values()
    assert (a is b, a is c, a is x, a.strides, c.strides) == (True, False, False, *[x.strides] * 2)


@pytest.mark.parametrize("in_place", [False, True])
def test_both_are_timed_at_one_address_on_the_given_values(xp, checked, in_place):
    seen = set()

    def work(x):
        seen.add((id(x), float(x[0])))
        x += in_place

    checked(work, work, inputs=(xp.ones(3),), check=False)
    assert [value for _, value in seen] == [1]


def test_the_smallest_float16_values_may_differ_by_one_step(xp):
    x = xp.full(99, 2**-20, "float16")
    assert not difference(lambda: x, lambda: x + np.float16(2**-24))
    assert difference(lambda: x, lambda: x * 0)


@pytest.mark.parametrize("name", ["sum", "argmax", "normalise"])
def test_a_cached_answer_does_not_pass(xp, normal, checked, name):
    base = getattr(xp, name, lambda x: x / abs(x).max())
    x = normal(500)
    answer = base(x)
    with pytest.raises(gpunb.CheckFailed, match="other values"):
        checked(base, lambda x: answer + 0, inputs=(x,))


def test_other_values_keep_what_a_kernel_may_rely_on(xp, normal, checked):
    inputs = xp.triu(normal(9, 9)), (normal(9, 9) > 0).astype("float32")
    checked(lambda a, mask: a * mask, lambda a, mask: xp.where(mask, xp.triu(a), 0), inputs=inputs)


def test_values_that_the_reference_rejects_are_skipped_with_a_note(xp, checked):
    def entropy(p):
        if abs(float(p.sum()) - 1) > 1e-6 or p[0] != 0.75:
            raise ValueError("no distribution")
        return p * xp.log(p)

    assert "Base raises ValueError" in checked(entropy, entropy, inputs=(xp.asarray([0.75, 0.25]),))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": np.ones(2)}, "must be a tuple"),
        ({"inputs": (1, 2)}, "cannot take these 2 inputs"),
        ({"inputs": (np.ones(2),), "backward": True}, "backward=True"),
        ({"inputs": (np.ones(2),), "check": True, "rtol": -1}, "rtol"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        gpunb.compare(lambda x: x, lambda x: x, device="cpu", **options)


def test_backward_checks_and_times_every_gradient(torch, device, checked):
    layer, x, backwards = torch.nn.Linear(8, 8), torch.randn(4, 8), []

    def by_hand(x, weight=layer.weight):
        out = x @ weight.T + layer.bias
        out.register_hook(backwards.append)
        return out.softmax(1)

    options = {"inputs": (x,), "backward": True}
    checked(lambda x: layer(x).softmax(1), by_hand, **options)
    assert len(backwards) > 10
    assert (layer.weight.grad, x.requires_grad) == (None, False)
    doubled = lambda x: by_hand(x, 2 * layer.weight - layer.weight.detach())  # noqa: E731
    for new, fault in [
        (lambda x: by_hand(x.detach()), r"gradient of inputs\[0\]"),
        (doubled, "gradient of the weights"),
        (lambda x: by_hand(x, layer.weight.detach()), "and new does not"),
        (lambda x: by_hand(x).detach(), "has a gradient"),
    ]:
        with pytest.raises(gpunb.CheckFailed, match=fault):
            checked(lambda x: layer(x).softmax(1), new, **options)
    backwards.clear()
    timing = gpunb.measure(by_hand, device=device, max_time=0.02, **options)
    assert len(backwards) > len(timing.samples)


def test_a_tensor_keeps_its_strides_and_is_restored(torch, checked):
    x = torch.randn(6, 8, dtype=torch.bfloat16)
    for view in (x.T, x[1:, ::2], x[0].expand(3, 8)):
        strides = view.stride()
        checked(lambda v: v * 2, lambda v, s=strides: v * (2 * (v.stride() == s)), inputs=[view])
    checked(lambda v: v * 2, lambda v: v.mul_(2), inputs=(x[:, ::2],))


def test_a_function_that_raises_does_not_spoil_the_array_for_the_next(normal, xp, device):
    x = normal(99)

    def broken():
        x.fill(0)
        raise OSError

    case = {"base": lambda: xp.maximum(x, 0), "broken": broken, "wrong": lambda: x * 7}
    with pytest.raises(gpunb.CheckFailed, match="wrong at"):
        gpunb.sweep(lambda: case, baseline="base", check=True, device=device, max_time=0.01)


def test_arrays_are_copied_out_of_any_plain_container(xp, device):
    x = xp.ones(3)
    pair = collections.namedtuple("pair", "a")(x)
    frozen = dataclasses.make_dataclass("frozen", ["a"], frozen=True, slots=True)(x)
    for held in (pair, frozen, types.SimpleNamespace(a=x), collections.OrderedDict(a=x)):

        def double(held):
            (held["a"] if isinstance(held, dict) else held.a).__imul__(2)

        gpunb.measure(double, inputs=[held], device=device, max_time=0.002)
    assert x.tolist() == [1, 1, 1]


def test_returning_nothing_passes_only_for_work_in_place(normal):
    def silent(x):
        x *= 2

    assert not difference(lambda x: x.__imul__(2), silent, inputs=[normal(9)])
    assert difference(lambda x: x.__imul__(2) * 5, silent, inputs=[normal(9)])


def test_skipping_a_tiny_update_does_not_pass(xp):
    fault = difference(lambda p: p.__isub__(1e-6), lambda p: p, inputs=[xp.ones(9, "float32")])
    assert "leaves it as it was" in fault


def test_masks_and_text_are_compared():
    x = np.ma.masked_invalid([1.0, np.nan, 0.0])
    assert not difference(lambda: {"x": x, "unit": "m"}, lambda: {"x": x * 1, "unit": "m"})
    assert "mask of the output" in difference(lambda: x, lambda: np.ma.masked_equal(x, 0))
    assert difference(lambda: (x, "m"), lambda: (x, "s"))


def test_a_kernel_may_rely_on_unit_length_but_not_on_luck(xp, normal, checked):
    x = normal(5, 50)
    unit = x / xp.sqrt((x * x).sum(1, keepdims=True))
    cosines = lambda x: x @ x.T / xp.outer(*[xp.sqrt((x * x).sum(1))] * 2)  # noqa: E731
    assert "need not handle" in checked(cosines, lambda x: x @ x.T, inputs=(unit,))
    with pytest.raises(gpunb.CheckFailed, match="not on other values"):
        checked(lambda x: x * x, lambda x: x + 0, inputs=(xp.ones(9),))


def test_a_few_values_may_stray_a_little_further(xp):
    x = xp.ones(5000, "float32")
    for count, error, passes in [(5, 2e-4, True), (6, 2e-4, False), (1, 3e-4, False)]:
        off = x + np.float32(error) * (xp.arange(5000) < count)
        assert (not difference(lambda: x, lambda off=off: off)) == passes


def test_a_gradient_that_ought_to_be_zero_is_noise(torch):
    def centred(x, bias):
        return x + bias - (x + bias).mean(0)

    def by_sums(x, bias):
        return (y := x + bias) - y.sum(0) / len(y)

    inputs = torch.randn(300, 8), torch.randn(8)
    assert not difference(
        centred, lambda x, b: by_sums(x * 3, b * 3) / 3, inputs=inputs, backward=True
    )
    assert difference(
        centred, lambda x, b: by_sums(x, b) + b - b.detach(), inputs=inputs, backward=True
    )


def test_a_tensor_can_still_be_resized(torch, checked):
    x, out = torch.ones(5), torch.empty(0)
    checked(lambda: torch.add(x, x, out=out), lambda: torch.mul(x, 2, out=out))
    assert x.resize_(99).shape == (99,)
