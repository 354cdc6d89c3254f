"""Runs the real command, with its private Ray, on a machine that seems to have one GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

FOLDER = Path(__file__).parent
CHECKOUT = FOLDER.parents[2]


def run_command(job_file, output, *overrides):
    """The rows, and the summary of the one actor. With `cluster.gpus_per_actor=0` the job runs on the CPU."""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "CUDA_VISIBLE_DEVICES")
    }
    environment |= {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "PYTHONPATH": f"{FOLDER / 'site'}{os.pathsep}{CHECKOUT}"}
    command = [sys.executable, "-m", "shardgen", "run", job_file, f"output.path={output}", "cluster.actors=1"]
    subprocess.run([*command, *overrides], cwd=CHECKOUT, env=environment, check=True)
    (actor,) = json.loads((output / "_summary.json").read_text())["actors"]
    return pq.read_table(output).to_pylist(), actor
