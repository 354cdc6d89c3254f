"""`shardgen verify`: whether the engine gives plain transformers' answers on the user's own rows."""

from pipeline.errors import JobError
from pipeline.spec.job import Job
from workers.protocol.engine import EngineInfo, Verification

MAX_LISTED = 20
GAP_NAMES = {"token": "their logits are", "beam": "their scores are", "log-probability": "the two are"}


def verify(job: Job, num_rows: int) -> tuple[str, bool]:
    """The report, and whether it found no real mismatch."""
    from jobs.tasks.registry import make_task
    from pipeline.run.one_off import verify_sample

    if job.sweep:
        reports = {name: verify(run.job, num_rows) for name, run in job.runs.items()}
        text = "\n".join(f"=== {name}\n{text}" for name, (text, _) in reports.items())
        return text, all(agrees for _, agrees in reports.values())
    if not job.has_model:
        raise JobError("verify checks a model's answers, and a job with eval.prediction_column runs no model")
    if job.head:
        return describe_vectors(verify_sample(job, make_task, num_rows))
    dtypes = {"dtype": job.model.dtype, "cache_dtype": job.engine.cache_dtype}
    lossy = " and ".join(f"{key} {value}" for key, value in dtypes.items() if value in ("int8", "int4", "fp8"))
    return describe(verify_sample(job, make_task, num_rows), lossy or "W8A8 matmuls")


def describe_vectors(verification: Verification) -> tuple[str, bool]:
    engine, comparisons = verification.engine, verification.comparisons
    wrong = [comparison for comparison in comparisons if comparison.differences]
    largest = max((comparison.logprob_error for comparison in comparisons), default=0)
    lines = [
        _heading(len(comparisons), engine),
        f"largest relative error against float32: {largest:.2g}; real mismatches: {len(wrong)}",
        *(f"  row {each.row + 1}: {each.logprob_error:.2g} apart: MISMATCH" for each in wrong[:MAX_LISTED]),
        *(f"not compared: {error}" for error in verification.errors[:MAX_LISTED]),
    ]
    return "\n".join(lines), bool(comparisons) and not wrong


def describe(verification: Verification, lossy_settings: str) -> tuple[str, bool]:
    engine, comparisons = verification.engine, verification.comparisons
    differences = sorted(
        ((comparison.row, difference) for comparison in comparisons for difference in comparison.differences),
        key=lambda pair: (pair[1].is_near_tie, pair[0]),
    )
    num_tokens = sum(comparison.num_tokens for comparison in comparisons)
    num_equal = num_tokens - sum(difference.kind != "log-probability" for _, difference in differences)
    num_real = sum(not difference.is_near_tie for _, difference in differences)
    logprob_error = max((comparison.logprob_error for comparison in comparisons), default=0)
    lines = [
        _heading(len({comparison.row for comparison in comparisons}), engine),
        f"token agreement: {num_equal:,} of {num_tokens:,} ({num_equal / max(num_tokens, 1):.2%}); "
        f"largest error in a log-probability: {logprob_error:.2g}",
        f"near-ties: {len(differences) - num_real}; real mismatches: {num_real}",
    ]
    for row, difference in differences[:MAX_LISTED]:
        place = f"row {row + 1}, sample {difference.sample_index}, token {difference.position + 1}"
        gap = f"{GAP_NAMES[difference.kind]} {difference.gap:.2g} apart"
        verdict = "near-tie" if difference.is_near_tie else "MISMATCH"
        lines.append(f"  {place}: another {difference.kind}; {gap}: {verdict}")
    lines += (f"not compared: {error}" for error in verification.errors[:MAX_LISTED])
    if loss := verification.loss:
        lines.append(
            f"{lossy_settings}, against the exact engine used above: perplexity of the answers "
            f"{loss.perplexity_rise:+.2%} (expected on the model's own text: {loss.expected_rise:+.2%}); "
            f"the same likeliest token at {loss.same_best_token:.1%} of positions"
        )
    return "\n".join(lines), bool(comparisons) and not num_real


def _heading(num_rows: int, engine: EngineInfo) -> str:
    return (
        f"{num_rows} rows in {engine.dtype} on {engine.device}; "
        f"model path: {engine.model_path}; attention: {engine.attention}"
    )
