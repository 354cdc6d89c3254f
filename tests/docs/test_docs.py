"""The manual's commands, job files and programs run as they are written.

A folder comes before a Hub name, so a tiny model lies in a folder of each real one's name.
"""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from pipeline.spec.loading import read_settings
from shardgen import Job
from tests.support.commands import CHECKOUT, invoke
from tests.support.heads import headed
from tests.support.vision import vision_model

PAGES = {path.name: path for path in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")))}
BASE_JOB = {
    "model": {"name": "MODEL"},
    "input": {"path": "tickets.csv"},
    "prompt": {"template": "{{ text }}"},
    "decoding": {"max_new_tokens": 4},
    "output": {"path": "out/job"},
}
FILE_COMMANDS = ("mkdir", "cp")
ROWS_OF_A_RUN = re.compile(r"\d+ rows \(\d+ computed, \d+ reused, \d+ failed\)")
ORDER = {"properties": {"is_urgent": {"type": "boolean"}}, "required": ["is_urgent"], "additionalProperties": False}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of shardgen's, and those that a guide moves files with, whole.

    The harness's tasks need the Hub; test_harness.py runs it on local ones.
    """
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    found = []
    for words in filter(None, (shlex.split(line, comments=True) for line in lines)):
        if "shardgen" in words:
            found.append(words[words.index("shardgen") + 1 :])
        elif words[0] in FILE_COMMANDS:
            found.append(words)
    return [arguments for arguments in found if arguments[0] != "harness"]


def job_files():
    found = [(page, yaml.safe_load(text)) for page in PAGES for text in blocks(page, "yaml")]
    return [pytest.param(page, settings, id=page) for page, settings in found if "apiVersion" not in settings]


@pytest.fixture
def clone(zoo, asked, tmp_path, monkeypatch):
    """With the files that the pages take a reader to have."""
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    text_model = zoo.path(max_position_embeddings=2048)
    Path("MODEL").symlink_to(text_model)
    Path("HuggingFaceTB").mkdir()
    for name in ("SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "SmolLM2-1.7B-Instruct"):
        Path("HuggingFaceTB", name).symlink_to(text_model)
    thinker = shutil.copytree(text_model, "HuggingFaceTB/SmolLM3-3B")
    Path(thinker, "chat_template.jinja").write_text("{{ messages[0].content }}<think>{# </think> #}")
    Path("HuggingFaceTB/SmolVLM-256M-Instruct").symlink_to(vision_model(zoo, "smolvlm"))
    with_heads = {
        "sentence-transformers/all-MiniLM-L6-v2": headed(zoo, "bert"),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": headed(
            zoo, "distilbert", ["NEGATIVE", "POSITIVE"]
        ),
        "Skywork/Skywork-Reward-V2-Qwen3-0.6B": headed(zoo, "qwen3", ["LABEL_0"], max_position_embeddings=2048),
    }
    for name, path in with_heads.items():
        Path(name).parent.mkdir()
        Path(name).symlink_to(path)

    Path("job.yaml").write_text(json.dumps(BASE_JOB))
    Path("tickets.csv").write_text("id,text,known_team\n1,Charged twice,billing\n2,It crashes,bug\n")
    Path("tickets").mkdir()
    pq.write_table(pa.table({"body": ["Charged twice"]}), "tickets/a.parquet")
    Path("banking77").mkdir()
    Path("banking77/categories.json").write_text('["card", "fee"]')
    Path("banking77/test.csv").write_text("text,category\n" + "My card?,card\nWhat fee?,fee\n" * 4)
    Path("order.json").write_text(json.dumps(ORDER))
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    Path("batch.jsonl").write_text(json.dumps(line) + "\n")


def succeeds(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, (arguments, result.stderr)
    return result.output


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_run_in_turn(clone, page):
    printed = ""
    for arguments in commands(page):
        if arguments[0] in FILE_COMMANDS:
            subprocess.run(arguments, check=True)
            continue
        if arguments[0] == "compare" and not page.startswith("guide-"):
            for folder in itertools.filterfalse(os.path.exists, itertools.takewhile("--html".__ne__, arguments[1:])):
                succeeds("run", "job.yaml", f"output.path={folder}")
        printed += succeeds(*(argument.replace("/mnt/", "mnt/") for argument in arguments))
    if page.startswith("guide-"):
        shown = ROWS_OF_A_RUN.findall("".join(blocks(page, "text")))
        assert shown
        assert ROWS_OF_A_RUN.findall(printed) == shown
        for program in blocks(page, "python"):
            exec(program.replace("/mnt/", "mnt/"), {})
    if page == "recipes.md":
        assert duckdb.sql(blocks(page, "sql")[0]).columns == ["id", "gist", "team"]
        assert pq.read_table("out/cascade/reviews.parquet")["label"].null_count == 0
        assert Path("out/best_of_n/train.jsonl").exists()
        assert json.loads(Path("out/best_of_n/best.jsonl").read_text().splitlines()[0])["messages"][1]["content"]
        assert Path("out/duplicates/pairs.csv").exists()
        assert json.loads(Path("out/review/labels/_summary.json").read_text())["rows_computed"] == 0
        checked = duckdb.sql("SELECT label FROM 'out/review/final.csv' WHERE id IN (203, 205) ORDER BY id")
        assert checked.fetchall() == [("Positive",), ("Negative",)]
        assert pq.read_table("out/long_documents/whole")["error"].to_pylist() == [None] * 3


@pytest.mark.parametrize(("page", "settings"), job_files())
def test_a_whole_job_runs_and_a_part_of_one_is_valid(clone, page, settings):
    Job(**BASE_JOB | {"decoding": {}} | settings)
    if {"model", "input", "output"} <= settings.keys() and not page.startswith("guide-"):  # its commands run it
        Path("whole.json").write_text(json.dumps(settings))
        succeeds("run", "whole.json", "input.limit=2")


@pytest.mark.parametrize("page", ["README.md", "python.md"])
def test_a_program_runs(clone, capsys, page):
    (program,) = blocks(page, "python")
    exec(program, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "example"),
    [
        ("README.md", "tickets/job"),
        ("guide-batch.md", "demo/job"),
        ("guide-eval.md", "eval/job"),
        ("guide-labelling.md", "nightly/job"),
        ("images.md", "images/job"),
        ("walkthrough.md", "banking77/job"),
        ("sweeps.md", "sweep/job"),
    ],
)
def test_a_quoted_example_is_the_file(page, example):
    assert yaml.safe_load(blocks(page, "yaml")[0]) == read_settings(str(CHECKOUT / f"examples/{example}.yaml"))


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES["README.md"].read_text())) == PAGES.keys() - {"README.md"}


@pytest.mark.parametrize("page", ["architecture.md", "engine.md"])
def test_the_source_files_that_a_page_names_exist(page):
    packages = ("jobs", "pipeline", "workers", "cachelib", "tests")
    files = [str(path) for package in packages for path in (CHECKOUT / package).rglob("*.[pc]*")]
    named = re.findall(r"`([\w/]+\.(?:py|c))`", PAGES[page].read_text())
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", PAGES[page].read_text()):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], link
