"""A row's tools, and whether a call is one that they allow."""

import json
from functools import lru_cache
from typing import Any

from jobs.structured.constraint import Constraint, constraint_for
from jobs.tools.formats import Call, Signatures
from pipeline.errors import BadRowError, JobError
from workers.protocol.requests import Grammar

NO_PARAMETERS: dict[str, Any] = {"properties": {}, "additionalProperties": False}


class Toolbox:
    def __init__(self, definitions: str) -> None:
        """From a JSON list of functions. Raises `BadRowError`."""
        self.signatures: Signatures = {}
        self.strict_names: list[str] = []
        for function in json.loads(definitions):
            name, parameters = function["name"], function.get("parameters") or NO_PARAMETERS
            if not isinstance(parameters, dict):
                raise BadRowError(f"the parameters of the tool '{name}' should be a JSON schema")
            self.signatures[name] = {"type": "object", **parameters}
            if function.get("strict"):
                self.strict_names.append(name)

    def constraint(self, name: str) -> Constraint:
        """Raises `BadRowError` if the tool's schema is not valid, or cannot be enforced."""
        try:
            schema = Grammar("json", json.dumps(self.signatures[name]))
            return constraint_for(schema, f"the parameters of the tool '{name}'")
        except JobError as error:
            raise BadRowError(str(error)) from None

    def checked(self, call: Call, is_enforced: bool) -> dict[str, str]:
        """As the output has it. Raises `ValueError` if it is malformed, and `BadRowError` if it is not allowed."""
        name, arguments = call
        if isinstance(arguments, str):  # as OpenAI's API has them, which some models have learnt
            arguments = json.loads(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("its name is not text, or its arguments are not an object")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # half of a surrogate pair cannot be stored
        if name not in self.signatures:
            raise BadRowError(f"the model called {name!r}, which is not among the tools it may call", "invalid_output")
        if (is_enforced or name in self.strict_names) and (fault := self.constraint(name).schema_fault(text)):
            raise BadRowError(f"in the call of '{name}', {fault}", "invalid_output")
        return {"name": name, "arguments": text}


toolbox_for = lru_cache(1024)(Toolbox)
