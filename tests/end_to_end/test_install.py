import os
import sys
import zipfile

import pytest

from tests.support.commands import CHECKOUT, COMMAND, execute


@pytest.fixture
def site(tmp_path):
    """The wheel's contents, as pip would lay them out."""
    built = execute(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=CHECKOUT)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    return tmp_path / "site"


def python(code, site):
    return execute(sys.executable, "-c", code, cwd=site.parent, env=os.environ | {"PYTHONPATH": str(site)})


def test_the_wheel_holds_every_source_file(site):
    for package in ("shardgen", "jobs", "pipeline", "workers", "cachelib", "shardgen_layers"):
        for source in (CHECKOUT / package).rglob("*"):
            assert source.suffix not in (".py", ".c", ".h") or (site / source.relative_to(CHECKOUT)).exists()
    assert python(
        "import shardgen, sys; shardgen.Job; print(sys.modules['pipeline'].__file__)", site
    ).stdout.startswith(str(site))


def test_a_package_that_replaced_ours_is_named(site):
    (site / "cachelib" / "__init__.py").write_text("from cachelib.base import BaseCache")
    result = execute(*COMMAND, "--help", cwd=site.parent, env=os.environ | {"PYTHONPATH": str(site)})
    assert result.returncode == 2
    assert "pip uninstall cachelib" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_module_imported_before_ours_is_named(site):
    (site.parent / "workers.py").touch()
    assert "workers.py) is already imported" in python("import workers; from shardgen import run", site).stderr


def test_help_imports_nothing_heavy(tmp_path):
    result = execute(sys.executable, "-X", "importtime", "-m", "shardgen", "generate", "--help", cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--model" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "ray", "pyarrow", "datasets", "numpy"}
