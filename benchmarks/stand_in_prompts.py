"""A prompt worker that stands for a cluster's worth of them, for `benchmarks.driver`."""

from array import array
from collections.abc import Iterator

from pipeline.prompts.prompt import BuiltPrompt, Prompt
from pipeline.prompts.recipe import AskedRow, make_prompts
from pipeline.run.requests import RequestMaker, RequestRecipe, RequestService
from pipeline.sources.source import Values
from workers.protocol.wire import num_shared_tokens


class ReplayedPrompts(RequestService):
    """Tokenises each distinct `text` once, and gives every row with that text those tokens and its own number.

    So the driver sends and gets as much as with a real worker, and no two prompts are equal.
    """

    def __init__(self, recipe: RequestRecipe, *_: object) -> None:
        RequestMaker.__init__(self, recipe.tasks(), make_prompts(recipe.prompts), recipe.reader, recipe.followed)
        self._by_text: dict[str, array[int]] = {}
        self._number_at = num_shared_tokens(self._tokens(1, "a"), self._tokens(2, "a"))

    def build_prompts(self, rows: list[AskedRow]) -> Iterator[BuiltPrompt]:
        return (self._replay(row) for _, row in rows)

    def _replay(self, row: Values) -> BuiltPrompt:
        if (text := row["text"]) not in self._by_text:
            self._by_text[text] = self._tokens(0, text)
        tokens = self._by_text[text][:]
        tokens[self._number_at : self._number_at + 1] = array("i", str(row["id"]).encode("utf-32-le"))
        return Prompt(tokens), len(tokens)

    def _tokens(self, number: int, text: str) -> "array[int]":
        ((prompt, _),) = self._prompts[0].build([{"id": number, "text": text}])
        assert isinstance(prompt, Prompt)
        return array("i", prompt.tokens)
