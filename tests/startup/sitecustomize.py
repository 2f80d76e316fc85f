"""For the hundreds of processes that the tests start, which mostly import libraries and end."""

import gc

gc.set_threshold(50_000)  # By default, collecting takes a sixth of their time.
