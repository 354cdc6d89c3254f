"""Ends a given response as the engine would."""

import numpy as np

from workers.engine.detokenizer import Detokenizer
from workers.engine.stopping import Stops, sample_of, with_text
from workers.sequence import RequestState, SequenceGroup, SequenceTable


def sample_saying(tokenizer, request, tokens, context_length):
    tokens, detokenize = np.array(tokens), Detokenizer(tokenizer)
    stops, group = Stops(detokenize, len(tokenizer)), SequenceGroup(RequestState(request), request, context_length)
    stops.watch(request)
    sequence = SequenceTable().start(group, 0)
    reasoning, length, reason = sequence.reasoning, 0, None
    while reason is None:
        length += 1
        reasoning, reason = stops.after(group, reasoning, tokens[:length])
    return with_text(sample_of(sequence, tokens[:length], reason, reasoning), request, detokenize)
