"""Runs in a case's kernel before the first cell. That environment may have no gpunb."""


def _find_modules_beside_the_notebook() -> None:
    import json
    import os
    import sys
    from importlib.machinery import PathFinder

    case = json.loads(os.environ["GPUNB_CASE"])
    if not case["variant"]:
        sys.path.append(case["folders"][0])
        return

    # A variant's own packages must win over a checkout that lies here. Editable installs are
    # often found after everything on sys.path, so these folders cannot go there.
    class LastResort:
        @staticmethod
        def find_spec(name: str, path: object = None, target: object = None) -> object:
            return None if path else PathFinder.find_spec(name, case["folders"])

    sys.meta_path.append(LastResort)  # type: ignore[arg-type]


_find_modules_beside_the_notebook()
del _find_modules_beside_the_notebook
