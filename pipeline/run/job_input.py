"""Opens a job's input. That needs the model's tokenizer if the job cuts its texts into pieces."""

from collections.abc import Mapping
from typing import Any

from pipeline.errors import BadRowError, JobError
from pipeline.models import Resolver
from pipeline.prompts.tokens import PromptEncoder
from pipeline.sources.combined import Input
from pipeline.sources.discovery import FileChoice, KnownFile, open_input
from pipeline.sources.pieces import in_pieces
from pipeline.spec.job import Job


def open_job_input(
    job: Job,
    resolve: Resolver,
    data: Any = None,
    known: Mapping[str, KnownFile] | None = None,
    keeps_index: bool = False,
    choose: FileChoice = list,
) -> Input:
    """For the last four, see `open_input`."""
    if job.input.chunk is None:
        return open_input(job.input, data, known, keeps_index, choose)
    rows, models = open_input(job.input, data, known, keeps_index=True, choose=choose), resolve(job.model, job.head)
    if job.input.chunk.tokens >= models.context_length:
        raise JobError(
            f"input.chunk.tokens is {job.input.chunk.tokens:,}, but the model's context is {models.context_length:,}; "
            "lower it, and leave room for the rest of the prompt and the answer"
        )
    encoder = PromptEncoder(models.tokenizer, markup="")

    def count_tokens(text: str) -> int:
        """As in a prompt, where a row's text holds no control token."""
        (tokens,) = encoder.encode([text])
        return len(text) if isinstance(tokens, BadRowError) else len(tokens)

    return in_pieces(rows, job.input.chunk, count_tokens, models.fingerprints()["tokenizer"])
