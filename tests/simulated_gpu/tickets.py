"""Labels examples/tickets with SmolLM2-135M on the simulated GPU and on the CPU, and compares the two.

Run it by hand, since it takes minutes: `python -m tests.simulated_gpu.tickets [KEY=VALUE ...]`.
"""

import sys
import tempfile
from pathlib import Path

from tests.support.simulated_gpu.command import run_command

JOB, MODEL = "examples/tickets/job.yaml", "HuggingFaceTB/SmolLM2-135M-Instruct"
ALLOWED = 0.1  # on these rows, transformers' own bfloat16 moves a probability by up to 0.05
# The trial that sizes the KV cache would run a step of 8,192 tokens.
SETTINGS = f"model.name={MODEL}", "engine.cache_memory=128MiB", "engine.speculation=never"


def main(overrides):
    with tempfile.TemporaryDirectory() as folder:
        expected, _ = run_command(JOB, Path(folder, "cpu"), *SETTINGS, *overrides, "cluster.gpus_per_actor=0")
        found, actor = run_command(JOB, Path(folder, "gpu"), *SETTINGS, *overrides)
    print({key: actor[key] for key in ("device", "dtype", "attention", "batch_invariant", "warnings")})
    agrees = (actor["device"], actor["attention"], actor["warnings"]) == ("cuda:0", "triton+graphs", [])
    for on_gpu, on_cpu in zip(found, expected, strict=True):
        ours, theirs = on_gpu["label_probabilities"], on_cpu["label_probabilities"]
        gap = max(abs(ours[label] - theirs[label]) for label in theirs)
        agrees &= gap <= ALLOWED  # so a label can differ only in a near tie
        labels = f"GPU {on_gpu['predicted_label']}, CPU {on_cpu['predicted_label']} ({on_cpu['confidence']:.3f})"
        print(f"{on_cpu['id']}: {labels}; probabilities differ by {gap:.3f}")
    print("They agree." if agrees else "They do NOT agree.")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
