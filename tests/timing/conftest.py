import runpy

import pytest

from gpunb.timing.resolution import FINEST_STEP


@pytest.fixture(scope="session")
def simulation(project):
    return runpy.run_path(str(project / "tools/coarse_timer.py"))


@pytest.fixture
def card(simulation):
    """A simulated card with the finest timer."""
    with simulation["SimulatedCard"](0, FINEST_STEP).installed() as installed:
        yield installed
