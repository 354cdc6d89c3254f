"""Turns a finished request's tokens into its result. Any thread may do so, while the engine steps on."""

from dataclasses import dataclass, replace
from itertools import chain

from workers.engine.detokenizer import Detokenizer
from workers.engine.stopping import with_text
from workers.protocol.requests import Result, RowError, Sample, Scores, Vector
from workers.sequence import Outcome, SequenceGroup


@dataclass(frozen=True, slots=True)
class Finished:
    group: SequenceGroup  # the last of the request's windows to finish
    detokenize: Detokenizer

    def result(self) -> Result:
        group, windows = self.group, []
        for _, outcome in sorted(group.state.window_outcomes.items()):
            if isinstance(outcome, list):
                outcome = [with_text(sample, group.request, self.detokenize) for sample in outcome]
            elif isinstance(outcome, Scores) and (reasoning := group.reasoning_before_choices):
                outcome = replace(outcome, reasoning_sample=with_text(reasoning, group.state.request, self.detokenize))
            windows.append(outcome)
        return Result(group.request.row, join_windows(windows), group.detected_tokens)


def join_windows(windows: list[Outcome]) -> Outcome:
    """Sample number i of a recording is sample number i of each window, in order."""
    if len(windows) == 1:
        return windows[0]
    if all(isinstance(window, Vector) for window in windows):
        return Vector(b"".join(window.values for window in windows if isinstance(window, Vector)))
    answered = [window for window in windows if isinstance(window, list)]
    if len(answered) < len(windows):
        return next(window for window in windows if isinstance(window, RowError))
    return [
        Sample(
            "".join(sample.text for sample in samples),
            list(chain.from_iterable(sample.tokens for sample in samples)),
            "length" if any(sample.finish_reason == "length" for sample in samples) else "stop",
            samples[0].logprobs and list(chain.from_iterable(sample.logprobs or () for sample in samples)),
            samples[0].top_logprobs and list(chain.from_iterable(sample.top_logprobs or () for sample in samples)),
        )
        for samples in zip(*answered, strict=True)
    ]
