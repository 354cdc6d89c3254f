import pytest

from tests.support.models import byte_tokenizer
from workers.engine.sequence import Row, Sequence
from workers.engine.stopping import finished_sample, with_text
from workers.messages import Decoding, OutputFormat, Request
from workers.sampling.grammar import Guides

TOKENIZER = byte_tokenizer()


def detokenize(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def feed(text, stop=(), max_new_tokens=200):
    """Returns the sample's text, its tokens as text, and its reason."""
    decoding = Decoding(stop=stop, format=OutputFormat(frozenset(TOKENIZER.encode("</s>~"))))
    prompt = TOKENIZER.encode("END")
    sequence = Sequence.start(Row(Request(0, prompt, decoding), len(prompt) + max_new_tokens, Guides(None, 0)), 0)
    for token in TOKENIZER.encode(text):
        sequence.tokens.append(token)
        if sample := finished_sample(sequence, detokenize):
            return with_text(sample, decoding, detokenize).text, TOKENIZER.decode(sample.tokens), sample.finish_reason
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
        ("ED", ("END", "DE"), None),  # the prompt is not searched
    ],
)
def test_stops(text, stop, expected):
    assert feed(text, stop) == expected


def test_a_stop_on_the_last_allowed_token_is_a_stop():
    assert feed("abc", ("c",), max_new_tokens=3) == ("ab", "abc", "stop")
    assert feed("abcd", ("d",), max_new_tokens=3) == ("abc", "abc", "length")
