"""Metrics that count words, in scripts other than English's."""

import jiwer
import pytest
import sacrebleu

from shardgen import JobError
from tests.jobs.scoring.test_eval import scored

CHINESE = ["今天天气很好\uff0c我们去公园散步吧。", "他说“3.5个GPU不够”。"]
CHINESE_ANSWERS = ["今天天气不错\uff0c我们去公园吧。", "他说“3.5个GPU太少”。"]


@pytest.mark.parametrize("text", [CHINESE[0], "你好", "ありがとうございます", "วันนี้อากาศดีมาก", "좋은 아침", "Thank you"])
def test_equal_texts_get_the_best_score(text):
    columns, values = scored([text], [text], metrics=["bleu", "chrf", "rouge2", "rougeL", "token_f1", "wer"])
    assert values == pytest.approx({"bleu": 100, "chrf": 100, "rouge2": 1, "rougeL": 1, "token_f1": 1, "wer": 0})
    assert columns["bleu"] == pytest.approx([100])


@pytest.mark.parametrize(("ours", "theirs"), [("auto", "zh"), ("zh", "zh"), ("char", "char"), ("intl", "intl")])
def test_bleu_equals_sacrebleu_with_that_tokenizer(ours, theirs):
    expected = sacrebleu.corpus_bleu(CHINESE_ANSWERS, [CHINESE], tokenize=theirs).score
    assert expected > 0
    assert scored(CHINESE, CHINESE_ANSWERS, metrics=["bleu"], tokenizer=ours)[1]["bleu"] == pytest.approx(expected)


def test_japanese_is_scored_by_character():
    reference, answer = "きょうは天気がいいです", "きょうは天気がわるいです"
    assert scored([reference], [answer + "。"], metrics=["wer", "token_f1"])[1] == pytest.approx(
        {"wer": jiwer.cer(reference, answer), "token_f1": 20 / 23}
    )
    expected = sacrebleu.corpus_bleu([answer], [[reference]], tokenize="char").score
    assert scored([reference], [answer], metrics=["bleu"])[1]["bleu"] == pytest.approx(expected)


def test_text_that_is_segmented_already_can_keep_its_words():
    assert scored(["今天 天气 很 好"], ["今天 天空 很 好"], metrics=["wer"], tokenizer="none")[1] == {"wer": 1 / 4}
    with pytest.raises(JobError, match="tokenizer applies only to"):
        scored(["a"], ["a"], metrics=["chrf"], tokenizer="zh")


def test_a_vowel_sign_is_part_of_its_word():
    reference, answer = "मेरा नाम राम है", "मेरी नाम राम है"
    assert scored([reference], [answer], metrics=["wer"])[1] == {"wer": jiwer.wer(reference, answer)}
