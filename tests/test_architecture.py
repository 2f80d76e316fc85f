import ast
import json
import re
import subprocess
import sys
import tomllib

import yaml

from gpunb.inputs.notebooks import code_of


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way(project):
    experiments = {folder.parent.name for folder in project.glob("gpunb/experiments/*/__init__.py")}
    for file in project.glob("gpunb/**/*.py"):
        place = file.relative_to(project).parts[1:]
        if place[0] in ("app", "__main__.py"):
            continue
        for parts in (name.split(".") for name in imports_of(file) if name.startswith("gpunb.")):
            assert parts[1] != "app", f"{file} imports the app"
            if parts[1] == "experiments":
                assert place[0] == "experiments", f"{file} imports an experiment"
                assert place[1] not in experiments or parts[2] == place[1], f"{file}: {parts}"


def test_importing_gpunb_loads_no_gpu_library():
    code = "import sys, gpunb.experiments.retrieval; print({'cupy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_source_notebooks_have_parameters_and_no_outputs(project):
    for path in project.glob("notebooks/*.ipynb"):
        cells = json.loads(path.read_text())["cells"]
        assert not any(cell.get("outputs") for cell in cells), path
        (declaring,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", ()))
        assert declaring["source"][0] == "# Parameters\n", path
        assert all(line[0] == "#" or "  # @param" in line for line in declaring["source"]), path


def test_notebooks_are_ready_for_colab(project):
    notebooks = {p.stem: json.loads(p.read_text()) for p in project.glob("notebooks/*.ipynb")}
    (set_up,) = {code_of(notebook)[0] for notebook in notebooks.values()}
    assert "gpunb_source" in set_up
    for name, notebook in notebooks.items():
        assert code_of(notebook)[-1].startswith("downloads.offer"), name
        assert (notebook["metadata"].get("accelerator") == "GPU") == (name != "summary")


def test_conda_environment_has_every_dependency(project):
    wanted = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(wanted) <= set(
        yaml.safe_load((project / "environment.yml").read_text().replace("python-fast", "fast"))[
            "dependencies"
        ][:-1]
    )


def test_links_between_docs_lead_somewhere(project):
    for page in [project / "README.md", *project.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
