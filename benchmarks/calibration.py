"""What calibration costs, and whether its threshold keeps its promise: `python -m benchmarks.calibration --help`."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer
from scipy.special import softmax

from benchmarks.driver import Texts, measure
from jobs.scoring import corrections
from jobs.scoring.threshold import Candidates, lowest_passing

app = typer.Typer(help=__doc__)
POPULATION = 20_000


@app.command()
def cost(rows: int = 1_000_000, labels: int = 20) -> None:
    """Seconds to score stored labels again, and to calibrate them. A stand-in engine gave the probabilities."""
    texts, choices = Texts(["Which is it?"], 1), [f"label{number}" for number in range(labels)]
    print("| Run | Seconds | Times scoring again | Peak memory |\n|" + " --- |" * 4)
    with tempfile.TemporaryDirectory() as folder:
        source, output, finished = Path(folder, "in", "a.parquet"), Path(folder, "out"), Path(folder, "finished")
        source.parent.mkdir()
        ids = np.arange(rows)
        pq.write_table(
            pa.table({"id": ids, "text": texts.texts * rows, "known": np.array(choices)[ids % labels]}), source
        )

        def run(**label: object) -> tuple[float, int]:
            sections = {"task": "label", "decoding": {}, "label": {"choices": choices, **label}}
            measured = measure(Path(folder), texts, "InstantEngine", 1, False, sections=sections)
            return measured.seconds, measured.peak_bytes

        run()
        output.rename(finished)
        scoring_seconds = 0.0
        for title, keys in {
            "Scoring again": {},
            "`calibrate: prior`": {"calibrate": "prior"},
            "`calibrate: references`, with a threshold": {"calibrate": "references", "target_precision": 0.9},
        }.items():
            shutil.copytree(finished, output)
            seconds, peak_bytes = run(reference_column="known", **keys)
            shutil.rmtree(output)
            scoring_seconds = scoring_seconds or seconds
            figures = f"{seconds:.1f} | {seconds / scoring_seconds:.2f} | {peak_bytes / 1e6:,.0f} MB"
            print(f"| {title} | {figures} |", flush=True)


@app.command()
def guarantee(trials: int = 300, target: float = 0.9) -> None:
    """How often the accepted rows miss the target, if the same references give the calibration and the threshold."""
    generator = np.random.default_rng(0)
    print("| Labels | References | Trials that miss | Mean share accepted |\n|" + " --- |" * 4)
    for num_labels, count, skill in ((2, 100, 1.5), (5, 300, 1.8), (20, 1000, 2.5)):
        bias = 3 * generator.normal(size=num_labels)

        def draw(size: int, bias: np.ndarray = bias, skill: float = skill) -> tuple[np.ndarray, np.ndarray]:
            known = generator.integers(len(bias), size=size)
            evidence = generator.normal(size=(size, len(bias))) + skill * np.eye(len(bias))[known]
            return softmax(3 * evidence + bias, axis=1)[:, None], known[:, None]

        misses, shares, (population, truth) = 0, [], draw(POPULATION)
        for _ in range(trials):
            probabilities, known = draw(count)
            parameters, folds = corrections.fit_with_folds(probabilities, known)
            held_out = corrections.cross_validated(probabilities, folds)
            candidates = Candidates.of(held_out.max(2)[:, 0], (held_out.argmax(2) == known)[:, 0])
            index, applied = lowest_passing(candidates, target), corrections.corrected(population, parameters)
            is_accepted = applied.max(2) >= (np.inf if index is None else candidates.confidence[index])
            misses += is_accepted.any() and (applied.argmax(2) == truth)[is_accepted].mean() < target
            shares.append(is_accepted.mean())
        print(f"| {num_labels} | {count:,} | {misses / trials:.1%} | {np.mean(shares):.0%} |", flush=True)


if __name__ == "__main__":
    app()
