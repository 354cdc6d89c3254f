"""A salt in a query reaches neither the output folder nor the terminal."""

import hashlib
import json

import pyarrow.parquet as pq
import pytest

from pipeline.spec.secrets import without_secrets
from tests.support.commands import invoke
from tests.support.projects import Project, rows
from tests.support.stand_in import without_ray

SALT = "pepper-grinder"


@pytest.fixture
def project(zoo, tmp_path, monkeypatch):
    without_ray(monkeypatch)
    project = Project(tmp_path, zoo.path())
    project.write("a.jsonl", rows(range(3)))
    return project


def test_the_folder_has_the_hashes_and_not_the_salt(project):
    query = f"SELECT sha256('{SALT}' || id) AS id, prompt FROM input -- {SALT}"
    export = f"export.query=SELECT md5($${SALT}$$ || id) AS id FROM output"
    job = project.job_file(f"input.query={query}", f"export.path={project.folder}/ids.csv", export)
    for command in ("plan", "run", "run"):
        result = invoke(command, job)
        assert (result.exit_code, SALT in result.output) == (0, False)
    hashes = [hashlib.sha256(f"{SALT}{number}".encode()).hexdigest() for number in range(3)]
    assert pq.read_table(project.out)["id"].to_pylist() == hashes
    assert [path.name for path, content in project.files().items() if SALT.encode() in content] == []
    recorded = json.loads((project.out / "_job.json").read_text())["job"]["input"]["query"]
    assert recorded == "SELECT sha256(*** || id) AS id, prompt FROM input ***"


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (f"SELECT sha256('{SALT}' || id), prompt FROM input", "column sha256((*** || id)) no name; add one with AS"),
        (f"FROM (SELECT '{SALT}' || id, prompt FROM input)", "no name"),
        (f"SELECT prompt,\n('{SALT}' || id)::INT AS n FROM input", "'***0' to INT32\n\nLINE 2: (*** || id)::INT"),
        (f"SELECT sha256('{SALT * 9}' || id) AS id prompt FROM input", "LINE 1: SELECT sha256(*** || id) AS id prompt"),
        (f"SELECT id, 'a' '{SALT}' '{SALT}' FROM input", "syntax error"),
        (f"SELECT sha256('{SALT} || id) FROM input", "unterminated"),
    ],
)
def test_no_error_shows_it(project, query, message):
    result = invoke("run", project.job_file(f"input.query={query}"))
    assert (result.exit_code, "grinder" in result.output) == (2, False)
    assert message in result.stderr


def test_the_names_of_files_and_short_numbers_stay():
    query = "SELECT 'é', hash(id + 7301942) FROM 'https://u:p@host/a.csv?key=k' WHERE share < 0.00125 LIMIT 2000"
    assert without_secrets(query) == (
        "SELECT ***, hash(id + ***) FROM 'https://***@host/a.csv?***' WHERE share < 0.00125 LIMIT 2000"
    )
