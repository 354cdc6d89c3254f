"""The `shardgen` command. Imports nothing heavy until a job is about to run."""

import json
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jobs.commands.console import FAILED, exit_codes, fail, report, show
from pipeline.errors import JobError, naming_job_file, require_extra, without_credentials

if TYPE_CHECKING:
    from pipeline.spec.job import Job

JOB_SUFFIXES = (".yaml", ".yml", ".json")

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
Model = Annotated[str, typer.Option(help="Hub name or folder.")]
Input = Annotated[str, typer.Option("--input", help="File, folder, glob, URL or Hub data set.")]
Output = Annotated[str, typer.Option(help="Folder or URL for the parquet parts.")]
Template = Annotated[str | None, typer.Option(help="Jinja over the row's columns.")]
Column = Annotated[str | None, typer.Option(help="Column of text, chat messages or token ids.")]
System = Annotated[str | None, typer.Option(help="System prompt.")]
Assistant = Annotated[str | None, typer.Option(help="A smaller model that drafts tokens.")]
MaxNewTokens = Annotated[int | None, typer.Option(help="Longest answer.  [default: 256]")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.  [default: 0]")]
Limit = Annotated[int | None, typer.Option(help="Use only the first rows.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run's results.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
# The job key that each flag sets. A flag that is not here is a key of its task's own section.
FLAG_KEYS = {
    "model": "model.name",
    "assistant": "model.assistant",
    "input_path": "input.path",
    "limit": "input.limit",
    **{name: f"prompt.{name}" for name in ("template", "column", "system")},
    **{name: f"decoding.{name}" for name in ("max_new_tokens", "temperature")},
    "output": "output.path",
    "overwrite": "output.overwrite",
}


@app.command()
def run(
    job: JobFile,
    more: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[JOB]... [KEY=VALUE]...",
            help="More job files; and any job key, such as decoding.max_new_tokens=64, which is set in every job.",
        ),
    ] = None,
) -> None:
    """Run, resume or top up a job. Several run in turn, and a model stays loaded while it is the same."""
    paths, overrides = _paths_and_overrides(more)
    if paths:
        _execute_in_turn([job, *paths], overrides)
    else:
        _execute(job, {}, overrides)


@app.command()
def generate(
    model: Model,
    input_path: Input,
    output: Output,
    overrides: Overrides = None,
    template: Template = None,
    column: Column = None,
    system: System = None,
    assistant: Assistant = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
) -> None:
    """Generate text for every row, without a job file."""
    _execute_flags("generate", **locals())


@app.command()
def label(
    model: Model,
    input_path: Input,
    output: Output,
    overrides: Overrides = None,
    choices: Annotated[str | None, typer.Option(help="Labels with commas between them, or a file of them.")] = None,
    method: Annotated[str | None, typer.Option(help="exact or greedy.  [default: exact]")] = None,
    reference_column: Annotated[str | None, typer.Option(help="Known labels, for a score.")] = None,
    template: Template = None,
    column: Column = None,
    system: System = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
) -> None:
    """Choose one of the given labels for every row, without a job file."""
    flags = locals()
    if choices and "," in choices and not os.path.exists(choices):
        flags = flags | {"choices": [choice.strip() for choice in choices.split(",")]}
    _execute_flags("label", **flags)


@app.command("eval")
def evaluate(
    input_path: Input,
    output: Output,
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(help="Hub name or folder.")] = None,
    prediction_column: Annotated[str | None, typer.Option(help="Answers to score, in place of a model.")] = None,
    reference_column: Annotated[str | None, typer.Option(help="The right answers.  [default: answer]")] = None,
    choices_column: Annotated[str | None, typer.Option(help="Lists of options, for multiple choice.")] = None,
    extract: Annotated[str | None, typer.Option(help="Regular expression; its last match is the answer.")] = None,
    metrics: Annotated[list[str] | None, typer.Option("--metric", help="May be repeated.")] = None,
    template: Template = None,
    column: Column = None,
    system: System = None,
    assistant: Assistant = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
) -> None:
    """Score a model, or a column of predictions, without a job file."""
    _execute_flags("eval", **locals())


@app.command()
def compare(
    outputs: Annotated[list[str], typer.Argument(metavar="OUTPUT...", help="Output folders, or a sweep's folder.")],
    metric: Annotated[str | None, typer.Option(help="What to rank by.  [default: the first that all have]")] = None,
    lower_is_better: Annotated[bool, typer.Option("--lower-is-better", help="For a metric of your own.")] = False,
    html: Annotated[str | None, typer.Option(help="A file for a page with plots. A sweep's folder gets one.")] = None,
    rows: Annotated[int, typer.Option(min=0, help="How many flipped rows of two outputs to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Rank runs on the rows that they share, with each one's difference from the best. Of two, show what flipped."""
    from jobs.commands import compare as comparing

    with exit_codes():
        found = comparing.compare(*outputs, metric=metric, lower_is_better=lower_is_better, html=html)
        print(json.dumps(found, indent=2, default=str) if as_json else found.describe(rows), flush=True)
        if page := html or comparing.write_page_of_sweep(found, outputs):
            print(f"with plots: {without_credentials(page)}", file=sys.stderr)


@app.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True}, add_help_option=False)
def harness(context: typer.Context) -> None:
    """Run lm-evaluation-harness, with its own arguments, on shardgen's actors."""
    with exit_codes():
        require_extra("harness", "harness tasks", "lm_eval")
        from jobs.harness import run_command

        run_command(context.args)


@app.command()
def plan(
    job: JobFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="Tokenise about this many rows; estimate the rest.")] = 100_000,
) -> None:
    """Show what a job would do. Loads no weights, starts no Ray and writes nothing."""
    with exit_codes():
        settings = _read_job(job, {}, overrides)
        from jobs.commands.plan import plan as plan_job

        print(plan_job(settings, rows=rows))


@app.command()
def status(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's or a sweep's folder.")],
    as_json: AsJson = False,
) -> None:
    """Show the progress, errors and throughput of a running or ended job."""
    from jobs.commands.status import describe_status, read_status

    with exit_codes():
        found = read_status(output)
    print(json.dumps(found, indent=2) if as_json else describe_status(found))


@app.command()
def peek(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's or a sweep's folder.")],
    rows: Annotated[int, typer.Option(min=0, help="How many of the latest answers to show.")] = 5,
    limit: Annotated[int, typer.Option(min=1, help="Take the figures from about this many rows.")] = 100_000,
    as_json: AsJson = False,
) -> None:
    """Show the answers so far, with label shares, errors and the share cut off. Does not disturb a run."""
    from jobs.commands.peek import peek as peek_at

    with exit_codes():
        found = peek_at(output, rows=rows, limit=limit)
    print(json.dumps(found, indent=2) if as_json else found)


@app.command()
def merge(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="The output.path that the shards share.")],
    more: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[JOB] [KEY=VALUE]...", help="A job file, in place of the shards' record; and any job key."
        ),
    ] = None,
) -> None:
    """Join the finished shards of a job with input.shard into one output. Loads no model."""
    paths, overrides = _paths_and_overrides(more)
    with exit_codes():
        if len(paths) > 1:
            raise JobError("a merge takes at most one job file")
        job = _read_job(paths[0], {"output.path": output}, overrides) if paths else None
        from jobs.commands.merge import merge_output

        result = merge_output(output, job, None, [] if job else overrides)
        for summary in result.values() if isinstance(result, dict) else ():
            show(summary)
        report(result)


@app.command()
def prune(output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's or a sweep's folder.")]) -> None:
    """Delete what was set aside: removed rows, answers that the output does not hold, and merged shards."""
    from pipeline.output import cleanup, sweep
    from pipeline.storage.store import Store

    with exit_codes():
        store = Store(output)
        begun = [name for name in sweep.runs_in(store) if name in store.sizes()] if sweep.is_sweep(store) else []
        for name in begun or [""]:
            pruned = cleanup.prune(store.within(name))
            line = f"deleted {pruned.num_bytes:,} bytes: {pruned.removed_rows:,} removed rows"
            if pruned.questions:
                line += f", and the answers to {', '.join(pruned.questions)} that were set aside"
            if pruned.shards:
                line += f"; also deleted {pruned.shards:,} merged shards"
            print(f"{name}: {line}" if name else line)


@app.command()
def verify(
    job: JobFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to replay.")] = 8,
) -> None:
    """Replay sample rows through plain transformers, and compare. Writes no output."""
    from jobs.commands.verify import verify as verify_job

    with exit_codes():
        text, agrees = verify_job(_read_job(job, {}, overrides), rows)
    print(text)
    if not agrees:
        fail("the engine's answers were not confirmed; do not trust this job's output", FAILED)


@app.command()
def doctor() -> None:
    """Print what a bug report needs about this machine, and check each kernel on it."""
    from jobs.commands.doctor import run_doctor

    with exit_codes():
        is_healthy = run_doctor(typer.echo)
    if not is_healthy:
        fail("a self-check failed; please include all of the above in a bug report", FAILED)


def _execute_flags(task: str, overrides: list[str] | None, **flags: Any) -> None:
    keys = {FLAG_KEYS.get(name, f"{task}.{name}"): value for name, value in flags.items() if value not in (None, [])}
    _execute(None, {"task": task, **keys}, overrides)


def _execute(path: str | None, flags: dict[str, Any], overrides: list[str] | None) -> None:
    with exit_codes():
        _run_in_turn([("", _read_job(path, flags, overrides))])


def _execute_in_turn(paths: list[str], overrides: list[str]) -> None:
    with exit_codes():
        if any(override.startswith(("output.path=", "output=")) for override in overrides):
            raise JobError("a key=value is set in every job, and each needs its own output.path; set it in the files")
        jobs = []
        for path in paths:
            with naming_job_file(path):
                jobs.append((path, _read_job(path, {}, overrides)))
        _run_in_turn(jobs)


def _run_in_turn(jobs: list[tuple[str, "Job"]]) -> None:
    from pipeline.cluster.head import starting_head_early
    from pipeline.process import collecting_rarely

    with starting_head_early(any(job.has_model for _, job in jobs)), collecting_rarely():
        from jobs.sequence import run_in_turn  # this brings in torch and Ray, which takes seconds

        run_in_turn(jobs, report, show)


def _paths_and_overrides(arguments: list[str] | None) -> tuple[list[str], list[str]]:
    paths = list(filter(_is_job_file, arguments or ()))
    return paths, [argument for argument in arguments or () if argument not in paths]


def _is_job_file(argument: str) -> bool:
    """A key has no slash, so `runs/lr=3.yaml` and a URL with a query are files too."""
    key, equals, _ = argument.partition("=")
    return "/" in key or os.path.isfile(argument) or (not equals and argument.lower().endswith(JOB_SUFFIXES))


def _read_job(path: str | None, flags: dict[str, Any], overrides: list[str] | None) -> "Job":
    from pipeline.spec.job import Job
    from pipeline.spec.loading import apply_overrides, read_settings, set_key

    settings = read_settings(path) if path else {}
    for key, value in flags.items():
        set_key(settings, key, value)
    apply_overrides(settings, overrides or ())
    job = Job(**settings)
    if job.output.path is None:
        raise JobError("output.path is required")
    return job
