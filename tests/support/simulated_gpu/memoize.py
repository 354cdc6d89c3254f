"""Makes the interpreter several times as fast, by skipping the type rules of calls that it has seen before.

A builtin of Triton's language, such as `+` or `tl.load`, turns into a few instructions of the builder. Which ones
depends only on the arguments' types and constants, so they are noted on the first call and repeated on later ones.
"""

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle

SEQUENCES = list, tuple, tl.tuple
IMPURE = {"create_get_program_id", "create_get_num_programs", "create_barrier"}


def memoized(builtin, builder):
    recipes, semantic = {}, TritonSemantic(builder)

    def call(*arguments, **options):
        if "_semantic" in options:  # from another builtin
            return builtin(*arguments, **options)
        handles = []
        key = _key(arguments, handles)
        if options:
            key = key, *options, _key(options.values(), handles)
        if recipe := recipes.get(key):
            return recipe.repeat(handles)
        if key in recipes:
            return builtin(*arguments, **options, _semantic=semantic)
        if len(set(map(id, handles))) < len(handles):  # `x * x` would not show which operand an instruction takes
            return builtin(*arguments, **options, _semantic=semantic)
        recipe = _Recipe(builder, handles)
        result = builtin(*arguments, **options, _semantic=TritonSemantic(recipe))
        recipes[key] = recipe if recipe.finish(result) else None
        return result

    return call


def _key(values, handles):
    """What decides the instructions. The tensors' data is added to `handles`."""
    key = []
    for value in values:
        kind = type(value)
        if kind is tl.tensor:
            handles.append(value.handle)
            key.append(value.__dict__.get("type_key") or _type_key(value))
        elif kind is int or kind is str or value is None:
            key.append(value)
        elif kind is tl.constexpr and type(value.value) is int:
            key.append((kind, value.value))
        elif isinstance(value, SEQUENCES):
            key.append((kind, _key(value, handles)))
        else:
            key.append((kind, repr(value)))
    return tuple(key)


def _type_key(tensor):
    tensor.type_key = f"tensor {tensor.type}"
    return tensor.type_key


class _Recipe:
    """Takes the builder's place in the first call. Handles are known by their place in a list, inputs first."""

    def __init__(self, builder, inputs):
        self._builder, self._handles = builder, list(inputs)
        self._instructions, self._constants, self._is_whole = [], [], True

    def __getattr__(self, name):
        method = getattr(self._builder, name)
        return (lambda *arguments: self._note(name, method, arguments)) if callable(method) else method

    def _note(self, name, method, arguments):
        result = method(*arguments)
        operands = [(index, value) for index, value in enumerate(arguments) if isinstance(value, TensorHandle)]
        operands = [(index, self._place(value)) for index, value in operands if not self._is_constant(value)]
        if operands or name in IMPURE:
            constants = [None if index in dict(operands) else value for index, value in enumerate(arguments)]
            self._instructions.append((method, constants, operands))
            self._handles.append(result)
        else:
            self._constants.append(result)
        return result

    def _is_constant(self, handle):
        return any(handle is constant for constant in self._constants)

    def _place(self, handle):
        place = next((place for place, known in enumerate(self._handles) if known is handle), None)
        self._is_whole &= place is not None  # reductions, for one, go round the builder
        return place

    def finish(self, result):
        """Whether the call can be repeated."""
        if type(result) is not tl.tensor:
            return False
        _type_key(result)
        self._result = dict(vars(result))
        self._result_place = None if self._is_constant(result.handle) else self._place(result.handle)
        self._handles = self._constants = None
        return self._is_whole

    def repeat(self, handles):
        for method, constants, operands in self._instructions:
            arguments = constants.copy()
            for index, place in operands:
                arguments[index] = handles[place]
            handles.append(method(*arguments))
        result = object.__new__(tl.tensor)
        result.__dict__ = self._result.copy()
        if self._result_place is not None:
            result.handle = handles[self._result_place]
        return result
