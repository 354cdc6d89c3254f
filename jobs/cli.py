"""The `shardgen` command. Imports nothing heavy until a job is about to run."""

from typing import Annotated, Any

import typer

from jobs.console import exit_codes, report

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


@app.command()
def run(
    job: Annotated[str, typer.Argument(metavar="JOB", help="A job file, in YAML or JSON.")],
    overrides: Overrides = None,
) -> None:
    """Run a job file."""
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


def _execute(path: str | None, flags: dict[str, Any], overrides: list[str] | None) -> None:
    from jobs import api
    from pipeline.spec.job import Job
    from pipeline.spec.loading import apply_overrides, read_settings, set_key

    with exit_codes():
        settings = read_settings(path) if path else {}
        for key, value in flags.items():
            set_key(settings, key, value)
        apply_overrides(settings, overrides or ())
        report(api.run(Job(**settings)))
