"""What the files of an output folder are called. docs/output.md describes them."""

import re

JOB, MANIFEST, SUMMARY, SUCCESS = "_job.json", "_manifest.json", "_summary.json", "_SUCCESS"
REPORT, OPENAI_OUTPUT = "_report.html", "_openai_output.jsonl"
TRIAL = "_TRIAL"  # in place of `SUCCESS`, after a run that left rows of the input out
MARKERS = (SUCCESS, TRIAL)
RESULT_FILES = (*MARKERS, SUMMARY, REPORT, OPENAI_OUTPUT)  # written at the end of a run; the marker is removed first
SWEEP, COMPARISON = "_sweep.json", "_comparison.html"  # beside the output folders of a sweep
REMOVED, LAST_TRIAL = "_removed", "_last_trial"
SHARDS, MERGED = "_shards", "_state/merged.json"

RUNS, STAGED = "_state/runs", "_state/staged"
KEYS, JOURNAL, PENDING, HIDDEN = "_state/keys", "_state/journal", "_state/pending", "_state/hidden"
SET_ASIDE = "_state/set_aside"

PART = re.compile(r"part-\d{6}-\d{5}-(?P<run>\d{6})(_\d+)?\.parquet")


def part_name(slot: int, index: int, run: int) -> str:
    """An input file has one slot, so its parts sort together, in order. No two runs write one name."""
    return f"part-{slot:06d}-{index:05d}-{run:06d}.parquet"


def keys_of(part: str) -> str:
    return f"{KEYS}/{part.removesuffix('.parquet')}"


def hidden_of(part: str) -> str:
    return f"{HIDDEN}/{part.removesuffix('.parquet')}"


def pending(part: str) -> str:
    return f"{PENDING}/{part.removesuffix('.parquet')}"


def removed(part: str) -> str:
    return f"{REMOVED}/{part}"


def run_of(name: str) -> int | None:
    """The run that wrote a part, a journal file or a part's file in `_state`. None for a file that is not ours."""
    match = PART.fullmatch(name) or re.fullmatch(r"(part-\d{6}-\d{5}-)?(?P<run>\d{6})(_\d+)?(\.arrow)?", name)
    return int(match["run"]) if match else None
