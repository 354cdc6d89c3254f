"""What a job costs in a session beyond its generation: `python -m benchmarks.session`."""

import logging
import time

import typer

import shardgen

ROWS = 8


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", jobs: int = 6, max_new_tokens: int = 16) -> None:
    """Each job has another template, as when a prompt is edited in a notebook."""
    logging.getLogger("shardgen").setLevel(logging.ERROR)
    rows = [{"number": number} for number in range(ROWS)]
    with shardgen.Session() as session:
        for index in range(jobs):
            job = {
                "model": {"name": model},
                "prompt": {"template": f"Give {index + 2} facts about the number {{{{ number }}}}."},
                "decoding": {"max_new_tokens": max_new_tokens},
            }
            started = time.perf_counter()
            summary = session.run(job, rows)
            seconds = time.perf_counter() - started
            print(
                f"job {index + 1}: {seconds:.2f} s, of which {summary.generation_seconds:.2f} s generation "
                f"and {seconds - summary.generation_seconds:.2f} s overhead; "
                f"{summary.rows_computed} rows on process {summary.actors[0]['pid']}",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
