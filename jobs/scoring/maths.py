"""Compares answers to maths problems: by their last number, or symbolically with math-verify."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

import regex

from pipeline.errors import require_extra

BOXED = regex.compile(r"\\(?:boxed|fbox)\s*(\{((?:[^{}\\]++|\\.|(?1))*+)\})", regex.DOTALL)
LATEX_THOUSANDS = regex.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|\\ |[\u00a0\u2009\u202f]) *(?=\d{3}(?!\d))")
PROSE = regex.compile(r"(?<![\\\p{L}])\p{L}{2}")
UNIT = r"(?:[kcm]?m|[km]?g|m?[lL]|m?s|h|hrs?|min|sec|ft|in|mi|yd|lbs?|oz|mph|[ap]m|st|nd|rd|th|[KMGT]B)"
OPERAND_END = r"(?:[\d)}!\u03c0]|(?<!\p{L})[a-z]|\\[a-z]+)"
OPERAND_START = r"(?:-?[\d(\\.\u221a\u03c0]|[a-z](?!\p{L}))"
# In this order. Afterwards, an expression is one word.
REWRITES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in {
        r"[\u2212\u2013]": "-",
        LATEX_THOUSANDS.pattern: ",",
        r"\\(?:text|math)(?:bf|rm|it)?\s*\{([^{}]*)\}|\\mbox\{([^{}]*)\}": r" \1\2 ",
        r"\^\s*\{?\\circ\}?|\u00b0[CF]?|\\?%|\\(?:left|right|displaystyle|quad)(?![a-z])|\\[,;: ]|~": " ",
        r"\\?[$\u20ac\u00a3\u00a5\u20b9]|\\[!()\[\]]": "",
        r"(?<=\d)(?:\*\*| \*\* )(?=[\d(])": "^",
        r"\*\*|[#`\"]": " ",
        r"[^\P{L}\p{Latin}\p{Greek}\u767e\u5343\u4e07\u4ebf]|[\u3001\u3002\uff0c\uff1a]": " ; ",
        r"[^\S\n]+": " ",
        r"\\[dtc]frac": r"\\frac",
        r"\\frac ?(\d) ?(\d)": r"\\frac{\1}{\2}",
        r"(?<=\d) ?\\frac|(?<=\d) (?=\d+/\d)": r"&\g<0>",  # a mixed number
        rf"(?<=\d *|/)(?:{UNIT}|units?) *\^ *\{{?[23]\}}?": "",
        rf"(?<={OPERAND_END}) ?([-+*/^<>\u00b1\u00b7\u00d7\u00f7\u2264\u2265]) ?(?={OPERAND_START}|\{{)": r"\1",
        r"(?<=[\d}]) (?=\\|[\u221a\u03c0{]|(?:pi|hundred|thousand|[mb]illion|trillion)\b)|(?<=[&{]) | (?=\})": "",
        r"(?<=\\[a-z]+) (?=[-\d{(\\])": "",
        r"(?<=(?:^|=) ?-) (?=[\d\\])": "",
        r"(?<=[(\[][^\s()\[\]]{1,40}(?: [^\s()\[\]]{1,40}){0,8}),(?<!\p{L}{2},) (?=[-\d\\])": ",,",  # a tuple
    }.items()
]
SEPARATOR = regex.compile(r"\s|(?<![<>!])=|\u2248|\\approx|(?<=\p{L}):")
UNIT_SUFFIX = regex.compile(rf"(?<=[\d}}]){UNIT}?(?:[-/](?:\p{{L}}{{2,}}(?<!pi)|[hs]))*$")
DIGITS = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
NUMBER = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<plain>{DIGITS})(?:(?:\\times|\\cdot|[*\u00d7])10\^\{{?(?P<power>-?\d{{1,3}})\}}?)?"
    rf"|(?:(?P<whole>\d+)&)?(?P<latex>\\frac\{{)?(?P<above>-?{DIGITS})(?(latex)\}}\{{|/)(?P<below>-?{DIGITS})(?(latex)\}}))"
)


@lru_cache(4096)
def last_number(text: str) -> Fraction | str | None:
    """Of the last box, if there is one. A number inside a larger expression is not the answer: that gives its text."""
    if boxes := BOXED.findall(text):
        text = boxes[-1][1]
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text.strip())
    if boxes or not (PROSE.search(text) or "\n" in text or ";" in text):  # all of it is one answer, such as "1, 2"
        text = regex.sub(rf"(?<=[\d}}]) +(?:{UNIT}\b|\p{{L}}{{2}})[\p{{L}} ./]*$", "", text)
        text = regex.sub(r"\s+", "", regex.sub(r"(?<=\d)\s+(?=\d)|(?<=\d),\s+", ",,", text))
        text = regex.sub(r"^\p{L}{2,}(?=[-\d])(?<!sin|cos|tan|log|ln|sqrt|exp)", "", text)
        words = [text] if text.count("=") > 1 and "," in text else SEPARATOR.split(text)
    else:
        words = [word.removesuffix("!") for word in SEPARATOR.split(text)]
    for word in reversed(words):
        word = _unwrapped(word)
        if re.search(r"\d", word) and not re.fullmatch(r"[A-Z][A-Za-z\d]*", word):  # not a name, such as CO2
            return _value(UNIT_SUFFIX.sub("", word))
    return None


def _unwrapped(word: str) -> str:
    word = word.rstrip(".,;:?*_'").lstrip("*_'")
    for opening, closing in ("()", "[]", "{}"):
        if "," in word and not NUMBER.fullmatch(word.strip("()[]{}")):  # an interval's brackets have a meaning
            break
        if word.count(opening) + word.count(closing) == word.startswith(opening) + word.endswith(closing):
            word = word.removeprefix(opening).removesuffix(closing)
    return word


def _value(word: str) -> Fraction | str:
    def exact(digits: str | None) -> Fraction:
        return Fraction(Decimal((digits or "0").replace(",", "")))

    if not (found := NUMBER.fullmatch(word)) or (found["below"] and not exact(found["below"])):
        return word.replace(",,", ",")
    if found["plain"]:
        value = exact(found["plain"]) * Fraction(10) ** int(found["power"] or 0)
    else:
        value = exact(found["whole"]) + exact(found["above"]) / exact(found["below"])
    return -value if found["sign"] == "-" else value


def is_same_number(prediction: str, reference: str) -> bool:
    return (ours := last_number(prediction)) is not None and ours == last_number(reference)


def math_verifier() -> Callable[[str, str], bool]:
    """math-verify limits its time with a signal, which only a main thread gets, so it runs in a process of its own."""
    require_extra("eval", "math_equal scores", "math_verify", "loky")
    import loky

    def verify(prediction: str, reference: str) -> bool:  # nested, so that it is pickled by value
        import math_verify

        ours, theirs = math_verify.parse(prediction), math_verify.parse(reference)
        numbers = [parsed[0] for parsed in (ours, theirs) if parsed and getattr(parsed[0], "is_Number", False)]
        # math-verify rounds to six decimals, which makes all small numbers equal.
        if (
            len(numbers) == 2
            and all(x.is_finite for x in numbers)
            and abs(numbers[0] - numbers[1]) * 1000 > abs(numbers[1])
        ):
            return False
        return bool(math_verify.verify(theirs, ours))

    @lru_cache(4096)
    def is_equal(prediction: str, reference: str) -> bool:
        executor = loky.get_reusable_executor(max_workers=1, timeout=60)
        return bool(executor.submit(verify, _as_latex(prediction), _as_latex(reference)).result())

    return is_equal


def _as_latex(text: str) -> str:
    """math-verify reads LaTeX only between delimiters, and would take a bare 2\\sqrt{3} for 2."""
    if boxes := BOXED.findall(text):
        text = boxes[-1][1]
    else:
        words = re.sub(r"\\(?:text|math|mbox|begin|end)\w*\{[^{}]*\}|\\\$", "", text)
        if re.search(r"\$|\\[(\[]|\n", words) or (
            " " in words and re.search(r"(?<![\\A-Za-z])[A-Za-z]{3}| is ", words)
        ):
            return text
    return rf"\boxed{{{LATEX_THOUSANDS.sub('', text)}}}"
