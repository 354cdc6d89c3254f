import numpy as np
import pytest

from tests.support.models import byte_tokenizer
from workers.engine.detokenizer import Detokenizer
from workers.engine.stopping import Stops, with_text
from workers.protocol.requests import Decoding, OutputFormat, Request, Sample
from workers.sequence import NO_REASONING, RequestState, SequenceGroup, SequenceTable

TOKENIZER = byte_tokenizer()
detokenize = Detokenizer(TOKENIZER)


def feed(text, stop=(), max_new_tokens=200):
    """Returns the sample's text, its tokens as text, and its reason."""
    decoding = Decoding(stop=stop, format=OutputFormat(frozenset(TOKENIZER.encode("</s>~"))))
    request, stops = Request(0, TOKENIZER.encode("END"), decoding), Stops(detokenize, len(TOKENIZER))
    group = SequenceGroup(RequestState(request), request, len(request.prompt) + max_new_tokens)
    tokens = np.array(TOKENIZER.encode(text))
    # What was learnt from another request's stops must not hide this one's.
    other = Request(1, [0], Decoding(stop=("§",)))
    stops.watch(other)
    for token in tokens:
        stops.after(SequenceGroup(RequestState(other), other, 99), NO_REASONING, np.array([token]))
    stops.watch(request)
    sequences = SequenceTable()
    sequences.start(group, 0)
    for length in range(1, len(tokens) + 1):
        newest = tokens[length - 1 : length]
        may_stop = sequences.is_end_token(newest).item() or (stop and stops.strings.may_end(newest).item())
        if (may_stop or length == max_new_tokens) and (reason := stops.after(group, NO_REASONING, tokens[:length])[1]):
            sample = Sample("", tokens[:length].tolist(), reason)
            return with_text(sample, request, detokenize).text, TOKENIZER.decode(sample.tokens), reason
    return None


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("ab</s>cd", (), ("ab", "ab</s>", "stop")),
        ("ab~cd", (), ("ab", "ab~", "stop")),
        ("a long way to the END of it", ("END",), ("a long way to the ", "a long way to the END", "stop")),
        ("xabcy", ("bc", "abc"), ("x", "xabc", "stop")),
        ("日本語の文章。次の文", ("章。",), ("日本語の文", "日本語の文章。", "stop")),
        ("a🙂🙂🙂🙂🙂🙃b", ("🙂🙃",), ("a🙂🙂🙂🙂", "a🙂🙂🙂🙂🙂🙃", "stop")),
        ("xE" + "<s>" * 30 + "NDy", ("END",), ("x", "xE" + "<s>" * 30 + "ND", "stop")),
        ("a1<s>b", ("1<s>",), ("a", "a1<s>", "stop")),
        ("ED", ("END", "DE"), None),  # the prompt is not searched
    ],
)
def test_stops(text, stop, expected):
    assert feed(text, stop) == expected


def test_a_stop_on_the_last_allowed_token_is_a_stop():
    assert feed("abc", ("c",), max_new_tokens=3) == ("ab", "abc", "stop")
    assert feed("abcd", ("d",), max_new_tokens=3) == ("abc", "abc", "length")
