import os
import sys
import zipfile

import pytest

from tests.support.commands import CHECKOUT, execute


@pytest.fixture
def site(tmp_path):
    """The wheel's contents, as pip would lay them out."""
    built = execute(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=CHECKOUT)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    return tmp_path / "site"


def python(code, site):
    return execute(sys.executable, "-c", code, cwd=site.parent, env=os.environ | {"PYTHONPATH": str(site)})


def test_the_wheel_holds_every_source_file_under_a_name_of_ours(site):
    assert [path.name for path in site.iterdir() if not path.name.startswith("shardgen")] == []
    for package in ("shardgen", "jobs", "pipeline", "workers", "cachelib", "shardgen_layers"):
        root = site if package.startswith("shardgen") else site / "shardgen_layers"
        for source in (CHECKOUT / package).rglob("*"):
            assert source.suffix not in (".py", ".c", ".h", ".jinja") or (root / source.relative_to(CHECKOUT)).exists()
    assert list(site.rglob("*.pyc")) == []


def test_another_distributions_package_of_the_same_name_works_beside_ours(site):
    (site / "cachelib").mkdir()
    (site / "cachelib" / "__init__.py").write_text("print('theirs')")
    assert python("import cachelib", site).stdout == "theirs\n"
    ours = python("import shardgen, sys; shardgen.Job; print(sys.modules['cachelib'].__file__)", site)
    assert ours.stdout == f"{site}/shardgen_layers/cachelib/__init__.py\n"


def test_a_module_imported_before_ours_is_named(site):
    (site.parent / "workers.py").touch()
    assert "workers.py) is already imported" in python("import workers; from shardgen import run", site).stderr


def test_help_imports_nothing_heavy(tmp_path):
    result = execute(sys.executable, "-X", "importtime", "-m", "shardgen", "generate", "--help", cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--model" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "ray", "pyarrow", "datasets", "numpy"}
