"""gpunb's pytest plugin, which is one fixture.

pytest imports this in every project where gpunb is installed. So it stands outside the package,
imports nothing of it, and has no hook or option until a test asks for the fixture.
"""

from collections.abc import Callable
from typing import Any

import pytest


@pytest.fixture(scope="session")
def _gpunb_recorder(pytestconfig: pytest.Config) -> Any:
    from gpunb.record.pytest_session import Recorder

    pytestconfig.pluginmanager.register(recorder := Recorder())
    return recorder


@pytest.fixture
def gpunb_measure(request: pytest.FixtureRequest, _gpunb_recorder: Any) -> Callable[..., Any]:
    """Time a function, and record it under this test's name and parameters if the test passes.

    Args:
        fn: What to time, as for `gpunb.measure`.
        name: Tells the measurements apart, if the test makes several.
        **options: Those of `gpunb.measure`, such as `inputs` and `max_time`.

    Returns:
        The `Measurement`.

    Example:
        >>> @pytest.mark.parametrize("n", [1000, 100_000])
        ... def test_sort(gpunb_measure, n):
        ...     gpunb_measure(numpy.sort, inputs=(numpy.arange(n),))
    """
    return _gpunb_recorder.measurer(request.node)
