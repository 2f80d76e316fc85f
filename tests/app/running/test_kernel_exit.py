"""A case's kernel must reach the end of Python's exit, which is when open files are flushed."""

import gzip
import textwrap

import pytest

LEAVES_FILES_OPEN = """
import atexit, gzip, helper, subprocess, sys, threading, time
helper.note()
plain, last = open('plain.txt', 'w'), open('last.txt', 'w')
plain.write('b')
atexit.register(lambda: last.write('c'))
packed = gzip.open('packed.gz', 'wt')
packed.write('d')
"""
OBSTACLES = {
    "none": "",
    "slow exit handler": "atexit.register(time.sleep, 3)",
    "child that nobody waits for": "child = subprocess.Popen(['sleep', '999'])",
    "child that ignores SIGTERM": """
        from multiprocessing import resource_tracker
        resource_tracker.ensure_running()
    """,
    # ipykernel's own flush hangs like this in a few exits of a hundred.
    "flush that outlasts the output thread": """
        def flush(output=sys.stdout.pub_thread.thread, me=threading.current_thread, nap=time.sleep):
            if me().name == 'Control':
                nap(0.5)
                nap(0 if output.is_alive() else 999)
        sys.stdout.flush = flush
    """,
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_files_that_a_notebook_leaves_open_are_whole(invoke, write_case, tmp_path, obstacle):
    (tmp_path / "helper.py").write_text("log = open('helper.txt', 'w')\ndef note(): log.write('a')")
    code = LEAVES_FILES_OPEN + textwrap.dedent(OBSTACLES[obstacle])
    assert invoke("run", write_case("n = 0", code), "--out", "out").exit_code == 0
    texts = [(tmp_path / f"{name}.txt").read_text() for name in ("helper", "plain", "last")]
    assert texts == ["a", "b", "c"]
    assert gzip.decompress((tmp_path / "packed.gz").read_bytes()) == b"d"


@pytest.mark.thorough
def test_a_thread_that_never_ends_does_not_hold_the_batch(invoke, write_case, write_plan):
    write_case("n = 0", "import threading; threading.Thread(target=threading.Event().wait).start()")
    assert invoke("run", write_plan(timeout=120), "--out", "out").exit_code == 0
