"""Asks a model whether it reasons without being led to. Some that do and some that never do share a chat template."""

from pipeline.cluster.dispatcher import Dispatcher
from pipeline.errors import RunError
from pipeline.prompts.chat.messages import with_system
from pipeline.run.prepare import PreparedJob
from pipeline.run.session import Session
from pipeline.spec.job import Job
from workers.protocol.requests import Decoding, Request, RowError
from workers.protocol.wire import Shard

QUESTION = "Is 91 a prime number?"
SPARE_TOKENS = 2  # for white space before the delimiter


def always_reasons(prepared: PreparedJob, session: Session, num_rows: int) -> bool:
    """Whether its greedy answer begins with the opening delimiter. The actors stay, for a job of `num_rows`."""
    chat, tokenizer = prepared.chat, prepared.models.tokenizer
    assert chat.reasoning
    opening = chat.reasoning.delimiters.opening
    text = chat.template.render(with_system([{"role": "user", "content": QUESTION}], chat.spec.system))
    prompt, delimiter = (tokenizer.encode(part, add_special_tokens=False) for part in (text, opening))
    if len(prompt) >= prepared.models.context_length:  # the system prompt alone is too long, which each row will report
        return False
    request = Request(0, prompt, Decoding(max_new_tokens=len(delimiter) + SPARE_TOKENS, keep_special_tokens=True))
    with session.computing(is_last=False) as prompt_workers:
        dispatcher = Dispatcher(session.start_pool(prepared, num_rows, prompt_workers))
        dispatcher.add(Shard.of([request]))
        while not (outcomes := dispatcher.outcomes()):
            pass
    outcome = outcomes[request.row]
    if isinstance(outcome, RowError):
        if not outcome.is_retryable:  # it does not fit the KV cache, and neither will the rows
            return False
        raise RunError(f"cannot ask the model whether it always reasons: {outcome.message}")
    assert isinstance(outcome, list)
    return outcome[0].text.lstrip().startswith(opening)


def as_always_reasoning(job: Job) -> Job:
    return job.model_copy(update={"prompt": job.prompt.model_copy(update={"always_reasons": True})})
