"""The engine's own CPU time on a GPU's workloads, and how busy it keeps simulated GPUs: `python -m benchmarks.host`."""

from typing import Annotated

import torch
import typer

from benchmarks.simulated import MODELS, simulate
from benchmarks.synthetic import WORKLOADS


def main(
    workload: Annotated[list[str] | None, typer.Option(help=f"{', '.join(WORKLOADS)}; all by default.")] = None,
    scale: Annotated[float, typer.Option(help="Multiplies the number of rows.")] = 1,
) -> None:
    """Needs no GPU and no model."""
    torch.set_num_threads(1)
    lines = []
    for model_name, model in MODELS.items():
        for name in workload or WORKLOADS:
            timeline = simulate(name, model, scale)
            host_seconds, seconds = timeline.host_seconds, timeline.now
            if model.num_devices == 1:
                print(f"{name}: host {host_seconds:.2f} s", flush=True)
            shares = ", ".join(f"{busy / seconds:.1%}" for busy in timeline.busy_seconds)
            lines.append(f"simulated {model_name} on {model.num_devices} H100, {name}: {seconds:.2f} s, busy {shares}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    typer.run(main)
