"""The package outside its checkout, and the README's first command in a fresh copy."""

import ast
import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest

import patchweave
from manual import make_workspace, run_page
from support import CASES, ROOT


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in ("pyproject.toml", "README.md", "Makefile", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "pipeline", folder / "pipeline")
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "x"],
    ):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.slow
def test_make_demo_needs_nothing_else(clone):
    output = subprocess.check_output(["make", "demo", f"PYTHON={sys.executable}"], cwd=clone, text=True, timeout=1200)
    assert "5 ok, 1 rejected" in output and "two-skies" in (clone / "patchweave-demo/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_installed_package_runs_the_readmes_three_paths(form, clone, tmp_path):
    def check(*command):
        return subprocess.check_output(list(map(str, command)), cwd=tmp_path, text=True, timeout=600)

    check(sys.executable, "-m", "venv", "env")
    if form == "wheel":
        check(sys.executable, "-m", "build", "--wheel", "--outdir", ".", clone)
    check(
        "env/bin/pip",
        "install",
        "--no-deps",
        *(tmp_path.glob("*.whl") if form == "wheel" else [f"git+{clone.as_uri()}"]),
    )
    # Borrows this environment's dependencies. The test above installs them afresh.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(tmp_path) in check("env/bin/python", "-c", "import patchweave; print(patchweave.__file__)")
    check("env/bin/patchweave", "build", CASES / "awkward", "-o", "out"), check("env/bin/patchweave", "report", "out")
    assert len(patchweave.open(tmp_path / "out")) == 45
    run_page(ROOT / "README.md", work := make_workspace(tmp_path / "work"), tmp_path / "env/bin/python")
    assert any(work.glob("run/checkpoint-*/model.safetensors")) and len(patchweave.open(work / "dataset")) == 4


def test_what_the_package_imports_is_declared_and_public():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    def plain(requirement):
        return re.sub(r"[-_.]", "", re.match(r"[\w.-]+", requirement)[0]).lower()

    declared = {plain(entry) for entry in (*project["dependencies"], *project["optional-dependencies"]["torch"])}
    modules = set()
    for path in (ROOT / "pipeline").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                modules |= {prefix + alias.name for alias in node.names}
    foreign = {module.split(".")[0] for module in modules} - {"patchweave", *sys.stdlib_module_names}
    providers = importlib.metadata.packages_distributions()
    assert {name for name in foreign if not declared & set(map(plain, providers.get(name, [name])))} == set()
    assert {module for module in modules if re.match(r"ray\b.*\._", module)} == set()
