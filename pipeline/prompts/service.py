"""What a prompt worker runs, and the form in which its prompts go back to the driver."""

import pickle
from collections.abc import Hashable, Iterable
from dataclasses import fields
from operator import attrgetter

from pipeline.prompts.prompt import BuiltPrompt, Prompt
from pipeline.prompts.recipe import PromptRecipe
from pipeline.sources.source import Values
from workers.protocol.requests import RowError
from workers.protocol.wire import front_code, front_decode

_fields_after_tokens = attrgetter(*(field.name for field in fields(Prompt)[1:]))


class PromptService:
    def __init__(self, recipe: PromptRecipe, probe_rows: list[Values], expected: list[BuiltPrompt]) -> None:
        """Refuses to serve unless it builds the probe's rows as the driver did."""
        self._prompts = recipe.make()
        if list(map(_comparable, self._prompts.build(probe_rows))) != list(map(_comparable, expected)):
            raise ValueError("it builds other prompts than the driver. Install the same libraries on every node")

    def build(self, rows: list[Values]) -> bytes:
        return pack_prompts(self._prompts.build(rows))


def pack_prompts(built: Iterable[BuiltPrompt]) -> bytes:
    tokens, others = [], []
    for prompt, num_tokens in built:
        if isinstance(prompt, RowError):
            rest: object = prompt
        else:
            rest = _fields_after_tokens(prompt)
            tokens.append(prompt.tokens)
        others.append((rest, num_tokens))
    return pickle.dumps((list(front_code(tokens)), others))


def unpack_prompts(packed: bytes) -> list[BuiltPrompt]:
    coded, others = pickle.loads(packed)
    tokens = front_decode(coded)
    return [
        (rest if isinstance(rest, RowError) else Prompt(next(tokens), *rest), num_tokens) for rest, num_tokens in others
    ]


def _comparable(built: BuiltPrompt) -> Hashable:
    prompt, _ = built
    if isinstance(prompt, RowError):
        return prompt
    media_keys = tuple(source.key for source in prompt.encoder_inputs), tuple(image.key for image in prompt.images)
    return tuple(prompt.tokens), media_keys, prompt.options
