"""`%gpu_timeit` and `%%gpu_timeit`, which `%load_ext gpunb` provides."""

import re
from typing import Any

from gpunb.errors import InputError
from gpunb.timing import Measurement, measure


def load_ipython_extension(shell: Any) -> None:
    def gpu_timeit(line: str, cell: str | None = None) -> Measurement:
        """Time a statement or a cell with `gpunb.measure`, and return the measurement.

            %gpu_timeit [-m cold|batch|wall] STATEMENT
            %%gpu_timeit [-m cold|batch|wall] [SETUP]

        SETUP runs untimed before every call. As with %timeit, names that the code assigns do
        not reach the notebook.
        """
        option = re.match(r"\s*(?:-m|--mode)[\s=]+(\S+)", line)
        rest = line[option.end() :].strip() if option else line.strip()
        timed, setup = (rest, "") if cell is None else (cell, rest)
        if not timed.strip():
            raise InputError("There is nothing to time. Write, say, `%gpu_timeit x @ x`.")
        names = dict(shell.user_ns)
        body, before = (
            compile(shell.transform_cell(text), "<timed>", "exec") for text in (timed, setup)
        )
        return measure(
            lambda: exec(body, names),
            mode=option[1] if option else "cold",
            setup=(lambda: exec(before, names)) if setup else None,
        )

    # Otherwise IPython would expand braces and dollar signs in the statement.
    from IPython.core.magic import no_var_expand

    shell.register_magic_function(no_var_expand(gpu_timeit), "line_cell")
