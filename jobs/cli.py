"""The `shardgen` command. Imports nothing heavy until a job is about to run."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jobs.console import FAILED, exit_codes, fail, report

if TYPE_CHECKING:
    from pipeline.spec.job import Job

app = typer.Typer(
    help="Run a Hugging Face model over a dataset, on this machine or a Ray cluster, and write parquet.",
    epilog="Exit codes: 0 done; 1 failed; 2 the job or its input is wrong; 3 done, but too many rows failed.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Any job key, such as decoding.max_new_tokens=64."),
]


JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A job file, in YAML or JSON.")]


@app.command()
def run(job: JobFile, overrides: Overrides = None) -> None:
    """Run, resume or top up a job."""
    _execute(job, {}, overrides)


@app.command()
def generate(
    model: Annotated[str, typer.Option(help="Hub name or folder.")],
    input_path: Annotated[str, typer.Option("--input", help="File, folder, glob, URL or Hub data set.")],
    output: Annotated[str, typer.Option(help="Folder or URL for the parquet parts.")],
    overrides: Overrides = None,
    template: Annotated[str | None, typer.Option(help="Jinja over the row's columns.")] = None,
    column: Annotated[str | None, typer.Option(help="Column of text, chat messages or token ids.")] = None,
    system: Annotated[str | None, typer.Option(help="System prompt.")] = None,
    assistant: Annotated[str | None, typer.Option(help="A smaller model that drafts tokens.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="Longest answer.  [default: 256]")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.  [default: 0]")] = None,
    limit: Annotated[int | None, typer.Option(help="Use only the first rows.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run's results.")] = False,
) -> None:
    """Generate text for every row, without a job file."""
    flags = {
        "model.name": model,
        "model.assistant": assistant,
        "input.path": input_path,
        "input.limit": limit,
        "prompt.template": template,
        "prompt.column": column,
        "prompt.system": system,
        "decoding.max_new_tokens": max_new_tokens,
        "decoding.temperature": temperature,
        "output.path": output,
        "output.overwrite": overwrite,
    }
    _execute(None, {key: value for key, value in flags.items() if value is not None}, overrides)


@app.command()
def plan(
    job: JobFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="Tokenise about this many rows; estimate the rest.")] = 100_000,
) -> None:
    """Show what a job would do. Loads no weights, starts no Ray and writes nothing."""
    with exit_codes():
        settings = _read_job(job, {}, overrides)
        from jobs.plan import plan as plan_job

        print(plan_job(settings, rows))


@app.command()
def status(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's output folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the progress, errors and throughput of a running or ended job."""
    from jobs.status import describe_status, read_status

    with exit_codes():
        found = read_status(output)
    print(json.dumps(found, indent=2) if as_json else describe_status(found))


@app.command()
def verify(
    job: JobFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to replay.")] = 8,
) -> None:
    """Replay sample rows through plain transformers, and compare. Writes no output."""
    from jobs.verify import verify as verify_job

    with exit_codes():
        text, agrees = verify_job(_read_job(job, {}, overrides), rows)
    print(text)
    if not agrees:
        fail("the engine's answers were not confirmed; do not trust this job's output", FAILED)


def _execute(path: str | None, flags: dict[str, Any], overrides: list[str] | None) -> None:
    from jobs import api

    with exit_codes():
        report(api.run(_read_job(path, flags, overrides)))


def _read_job(path: str | None, flags: dict[str, Any], overrides: list[str] | None) -> "Job":
    from pipeline.spec.job import Job
    from pipeline.spec.loading import apply_overrides, read_settings, set_key

    settings = read_settings(path) if path else {}
    for key, value in flags.items():
        set_key(settings, key, value)
    apply_overrides(settings, overrides or ())
    return Job(**settings)
