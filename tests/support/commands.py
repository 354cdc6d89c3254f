import json
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from jobs.commands.cli import app

COMMAND = [sys.executable, "-m", "shardgen"]
CHECKOUT = Path(__file__).parents[2]


def job_file(settings, folder):
    (folder / "job.json").write_text(json.dumps(settings))
    return str(folder / "job.json")


def invoke(*arguments):
    """Runs the command in this process, which saves importing torch again."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def execute(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, check=False, **options)
