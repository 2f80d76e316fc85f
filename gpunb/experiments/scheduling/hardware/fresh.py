"""Calls a function in a new Python process.

`multiprocessing` would run the caller's script again, which a user's script may not expect.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")
_PATIENCE = 120.0
_CHILD = """
import pathlib, pickle, sys
function, arguments = pickle.load(sys.stdin.buffer)
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(function(*arguments)))
"""


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        child = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD, answer],
            input=pickle.dumps((function, arguments)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            timeout=_PATIENCE,
            check=False,
        )
        if not answer.exists():
            last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"The fresh process failed with status {child.returncode}. {last}")
        return pickle.loads(answer.read_bytes())
