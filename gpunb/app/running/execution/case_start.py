"""Runs before a case's own code: in its kernel, or as `sitecustomize` in a command's Pythons.

That environment may have no gpunb.
"""


def _find_modules_beside_the_notebook(folders: list[str], is_variant: bool) -> None:
    import sys
    from importlib.machinery import PathFinder

    if not is_variant:
        sys.path.insert(sys.path.index("") if "" in sys.path else len(sys.path), folders[0])
        return

    # A variant's own packages must win over a checkout that lies here. Editable installs are
    # often found after everything on sys.path, so these folders cannot go there.
    class LastResort:
        @staticmethod
        def find_spec(name: str, path: object = None, target: object = None) -> object:
            return None if path else PathFinder.find_spec(name, folders)

    sys.meta_path.append(LastResort)  # type: ignore[arg-type]


def _list_opened_files(listing: str, folders: list[str]) -> None:
    """Each once for reading, writing and listing, for --resume to sort out afterwards."""
    import glob
    import json
    import os
    import sys

    descriptor = os.open(listing, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    # pip can install to any folder on the path.
    others = {os.path.abspath(folder) for folder in sys.path} - set(folders)
    installed = [folder for folder in others if glob.glob("*.dist-info", root_dir=folder)]
    roots = os.path.dirname(os.__file__), "/proc", "/sys", "/dev", *installed
    libraries = tuple(f"{root}/" for root in roots)
    seen: set[tuple[str, str]] = set()

    def note(kind: str, name: str) -> None:
        path = os.path.abspath(os.fsdecode(name))
        if (kind, path) in seen or path.startswith(libraries) or "-packages/" in path:
            return
        seen.add((kind, path))
        changed = os.stat(path).st_ctime_ns if os.path.exists(path) else 0
        os.write(descriptor, json.dumps([kind, path, changed]).encode() + b"\n")

    def on_event(event: str, arguments: tuple) -> None:
        if event == "import" and arguments[0].startswith("gpunb.experiments."):
            os.write(descriptor, json.dumps(["package", arguments[0]]).encode() + b"\n")
        if event not in {"open", "os.rename", "os.listdir", "os.scandir"}:
            return
        try:
            if event == "os.rename":
                note("wrote", arguments[1])
            elif event != "open":
                note("listed", arguments[0])
            else:
                note("wrote" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read", arguments[0])
        except (OSError, TypeError, ValueError):  # An error here would be raised by `open`.
            pass

    sys.addaudithook(on_event)


def _keep_the_exit_from_hanging() -> None:
    """Jupyter terminates a kernel that is slow to end, and then open files are never flushed."""
    import asyncio
    import atexit

    from ipykernel.kernelapp import IPKernelApp

    app = IPKernelApp.instance()
    # It would wait up to 29 s for a child that ignores SIGTERM, or that nobody has reaped.
    # The batch kills whatever is left.
    if end_children := getattr(app.kernel, "_progressively_terminate_all_children", None):
        app.kernel._progressively_terminate_all_children = lambda: asyncio.wait(
            [asyncio.ensure_future(end_children())], timeout=1
        )
    # ipykernel stops its output thread first, for which this one may be about to wait.
    # Exit handlers run in reverse, so ours come before that.
    if control := app.control_thread:
        atexit.register(control.join, 3)


def _run_the_hidden_sitecustomize() -> None:
    import os
    import sys
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if (spec := PathFinder.find_spec(__name__, others)) and spec.loader:
        sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


def _start() -> None:
    import json
    import os

    case = json.loads(os.environ.get("GPUNB_CASE", "{}"))
    if __name__ != "sitecustomize":
        _find_modules_beside_the_notebook(case["folders"], bool(case["variant"]))
        _list_opened_files(case["uses"], case["folders"])
        _keep_the_exit_from_hanging()
        return
    if case.get("is_command"):
        if case["hides_checkout"]:
            _find_modules_beside_the_notebook(case["folders"], is_variant=True)
        _list_opened_files(case["uses"], case["folders"])
    _run_the_hidden_sitecustomize()


_start()
