from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs.scoring.test_eval import scored

EQUAL = [
    (r"The share is $\boxed{\frac{3}{4}}$.", "0.75"),
    (r"The ratio is $\boxed{0.2}$, after 3 steps.", "1/5"),
    (r"We get $\boxed{\dfrac{9}{11}}$.", r"\frac{9}{11}"),
    (r"The van costs $\boxed{12{,}750}$.", "12750"),
    (r"So she saves \boxed{\$4,\!200}", "4200"),
    (r"There are $\boxed{36\,000}$ seats.", "36000"),
    (r"The change is $\boxed{-\$15}$.", "-15"),
    (r"The area is $\boxed{48} \text{ m}^2$.", "48"),
    (r"\boxed{48 \text{ cm}^2}", "48"),
    (r"It comes to \boxed{8,400}.", "8400"),
    ("He pays **$31.00**.", "31"),
    (r"First \boxed{2}, but no: \boxed{x = 3}", "3"),
    (r"The side is $\boxed{2 \sqrt{3}}$.", r"2\sqrt{3}"),
    (r"\boxed{1\frac12}", "1.5"),
    ("So 9 * 2 = 18 dollars.", "She makes 9*2=18.\n#### 18"),
]
DIFFERENT = [
    (r"So the chance is $\boxed{\frac{3}{8}}$.", r"\frac{5}{8}"),
    (r"The slope is $\boxed{-\frac{2}{7}}$.", r"\frac{2}{7}"),
    (r"The side is $\boxed{5\sqrt{3}}$.", r"2\sqrt{3}"),
    (r"The total is $\boxed{7{,}250}$.", "250"),
    ("She eats 1/4", "4"),
    ("2", r"2\sqrt{3}"),
    (r"It is $3 \pi$.", "3"),
    ("It is $2^3$.", "3"),
    ("It is 16 - 3", "3"),
    ("It is $x + 2$.", "y + 2"),
    ("The point is $(1, 2)$.", "(3, 2)"),
    (r"\boxed{1, 2}", "2"),
    (r"\boxed{5!}", "5"),
    (r"\boxed{x < 3}", "3"),
    (r"\boxed{(1, 2]}", "[1, 2]"),
    ("12345678901234567891", "12345678901234567892"),
    ("0.0000001", "0.0000002"),
    ("none", "0"),
]
PLAIN_EQUAL = [
    ("It is -$1,234.50.", -1234.5),
    ("about .5", 0.5),
    ("It is 1e-05", 0.00001),
    (r"It is $2 \times 10^{3}$", 2000),
    ("It emits 5 tons of CO2.", 5),
    ("The area is 48 m^2.", 48),
    ("It goes at 60km/h (or so).", 60),
    ("Answer:7!", 7),
    ("The rise is 25%.", 25),
    ("In 2020, 5 came (of 7).", 7),
    ("She has 1 1/2 cups.", 1.5),
    ("答案是18。", 18),
    ("Steps:\n- 5 apples", 5),
    ("It costs $5/hour, a lot.", 5),
    ("5 m", 5),
    ("18.", 18),
]
PLAIN_DIFFERENT = [("3 million", 3), ("It is 3 million.", 3), ("At 10:30", 30), ("It is 3,5", 5), ("3 4", 34)]
PLAIN_DIFFERENT += [("It is 2x.", 2), ("It is 5².", 5), ("1/0", 0), (r"It is \sqrt 3", 3), (r"0.\overline{3}", 3)]


def wrongly_scored(metric, equal, different):
    texts, references = zip(*equal, *different, strict=True)
    scores = scored(references, texts, metrics=[metric])[0][metric]
    return [pair for pair, score in zip(equal + different, scores, strict=True) if score != (pair in equal)]


def test_numeric_match_reads_whole_values():
    assert wrongly_scored("numeric_match", EQUAL, DIFFERENT) == []
    assert wrongly_scored("numeric_match", PLAIN_EQUAL, PLAIN_DIFFERENT) == []


@pytest.mark.slow
def test_math_equal_compares_symbolically_in_any_thread():
    equal = [*EQUAL, (r"So \boxed{\sqrt{12}}", r"2\sqrt{3}"), ("It is $(x+1)^2$.", "x^2 + 2x + 1")]
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(wrongly_scored, "math_equal", equal, DIFFERENT).result() == []


@pytest.mark.parametrize("metric", ["numeric_match", "math_equal"])
def test_equal_values_vote_together_and_samples_without_one_abstain(metric):
    texts = ["I give up.", "I give up.", "I give up.", "3", r"\boxed{\frac12}", "It is 0.5"]
    assert scored(["1/2"], texts, n=6, metrics=[metric, "majority_vote"])[1]["majority_vote"] == 1
