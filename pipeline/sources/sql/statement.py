"""What the text of a query says: which files it reads, and which columns of its result are only passed on."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import duckdb

from pipeline.errors import JobError

Node = dict[str, Any]  # of DuckDB's syntax tree
NAME_LISTS = ("column_names", "using_columns")
# These return one of the values of their first argument.
PICKING_FUNCTIONS = {
    *("any_value", "arbitrary", "first", "last", "min", "max", "mode", "arg_min", "arg_max", "min_by", "max_by"),
    *("argmin", "argmax", "arg_min_null", "arg_max_null", "first_value", "last_value", "nth_value", "lag", "lead"),
}


class Statement:
    """Column names are in lower case here, because SQL ignores their case."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, text: str, key: str, table: str) -> None:
        statements = connection.extract_statements(text)
        if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
            found = ", ".join(statement.type.name for statement in statements) or "nothing"
            raise JobError(f"{key} must be one SELECT statement, but DuckDB reads it as: {found}")
        nodes = list(_nodes_in(root := _tree_of(connection, text)))
        self.text, self._connection, self._root, self._roles = text, connection, root, (key, table)
        # `setseed` does not reach a percentage, and the default method keeps or drops whole blocks of rows.
        if unseeded := [node for node in nodes if node.get("is_percentage") and node["seed"] < 0]:
            for sample in unseeded:
                method = sample["method"].replace("System", "Bernoulli")
                sample |= {"method": method, "seed": 1, "repeatable": True}
            self.text = self._text_of(root)
        self._names = {name.lower() for node in nodes for key in NAME_LISTS for name in node.get(key) or ()}
        self._has_star = any(node.get("class") == "STAR" for node in nodes)
        ours = {table, *(entry["key"].lower() for node in nodes for entry in node.get("cte_map", {}).get("map", ()))}
        self._other_tables = [
            node
            for node in nodes
            if node.get("type") == "TABLE_FUNCTION"
            or (node.get("type") == "BASE_TABLE" and node["table_name"].lower() not in ours)
        ]
        self._definitions: dict[str, list[Node]] = defaultdict(list)
        for node in nodes:
            for name, expression in _definitions_in(node):
                self._definitions[name.lower()].append(expression)

    @property
    def table_names(self) -> list[str]:
        """The names, as written, of the tables that are neither the job's rows nor defined by the query."""
        nodes = _nodes_in(self._other_tables)
        return [".".join(node["qualified_name"]["path"]) for node in nodes if node.get("type") == "BASE_TABLE"]

    @property
    def paths(self) -> list[str]:
        """The text that may name a file: tables' names, and the arguments of table functions."""
        nodes = list(_nodes_in(self._other_tables))
        columns = [".".join(node["column_names"]) for node in nodes if node.get("class") == "COLUMN_REF"]  # "a.csv"
        strings = [node["text"] for node in nodes if node.get("kind") == "STRING"]
        return [*self.table_names, *columns, *strings, *self._computed_paths]

    @property
    def locations(self) -> list[str]:
        """Every text in the clauses that name other files."""
        values = (value for node in _nodes_in(self._other_tables) for value in node.values())
        return [*(value for value in values if isinstance(value, str)), *self._computed_paths]

    @cached_property
    def _computed_paths(self) -> list[str]:
        """DuckDB lets a file's name depend on no row, so each can be computed ahead."""
        paths = []
        for table in self._other_tables:
            for argument in table.get("function", {}).get("arguments", ()):
                nodes = list(_nodes_in(argument))
                has_text = any(node.get("kind") == "STRING" for node in nodes)
                if has_text and not any(node.get("class") == "SUBQUERY" for node in nodes):
                    texts = self._texts_from(argument["expression"])
                    if table["function"]["function_name"] == "query":
                        texts = [path for sql in texts for path in Statement(self._connection, sql, *self._roles).paths]
                    paths += texts
        return paths

    def _texts_from(self, expression: Node) -> list[str]:
        root = _tree_of(self._connection, "SELECT 1")
        root["statements"][0]["node"]["select_list"] = [expression]
        try:
            [(value,)] = self._connection.execute(self._text_of(root)).fetchall()
        except duckdb.BinderException:  # such as `header = 'true'`, which is an option
            return []
        return [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]

    def selecting_also(self, names: list[str]) -> str | None:
        """The query with more columns, or None if they would change its rows. With an aggregate, it fails to bind."""
        root = copy.deepcopy(self._root)
        node = root["statements"][0]["node"]
        is_distinct = any(m["type"] == "DISTINCT_MODIFIER" and not m["distinct_on_targets"] for m in node["modifiers"])
        if node["type"] != "SELECT_NODE" or is_distinct or node["aggregate_handling"] != "STANDARD_HANDLING":
            return None
        node["select_list"] += (
            {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": "", "column_names": [name]} for name in names
        )
        return self._text_of(root)

    def may_read(self, column: str) -> bool:
        return self._has_star or column in self._names

    def origin(self, name: str, columns: set[str], seen: frozenset[str] = frozenset()) -> str | None:
        """The one of the table's `columns` whose values a column of the result has.

        This goes by names, across all parts of the query. A name that stands for two things has no origin.
        """
        origins: set[str | None] = set()
        if name in columns and (seen or name not in self._definitions):
            origins.add(name)
        if name not in seen:
            for expression in self._definitions.get(name, ()):
                source = self._passed_on(expression, columns)
                if source != name or name in columns:
                    origins.add(source and self.origin(source, columns, seen | {name}))
        return origins.pop() if len(origins) == 1 else None

    def _text_of(self, root: Node) -> str:
        [(text,)] = self._connection.execute("SELECT json_deserialize_sql(?)", [json.dumps(root)]).fetchall()
        return str(text)

    def _passed_on(self, expression: Node, columns: set[str]) -> str | None:
        if expression.get("function_name") in PICKING_FUNCTIONS:
            inner = _nodes_in(expression.get("arguments") or expression.get("children"))
            argument = next((node for node in inner if "class" in node), None)
            return self._passed_on(argument, columns) if argument else None
        if expression["class"] != "COLUMN_REF":
            return None
        *qualifiers, name = (str(part).lower() for part in expression["column_names"])
        others = {table["alias"].lower() for table in self._other_tables}
        is_field_or_foreign = any(qualifier in columns or qualifier in others for qualifier in qualifiers)
        return None if is_field_or_foreign else name


def _tree_of(connection: duckdb.DuckDBPyConnection, text: str) -> Node:
    [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [text]).fetchall()
    return dict(json.loads(tree))


def _definitions_in(node: Node) -> Iterator[tuple[str, Node]]:
    for expression in node.get("select_list", ()):
        if expression["alias"]:
            yield expression["alias"], expression
        elif expression["class"] == "COLUMN_REF":
            yield expression["column_names"][-1], expression
    for entry in node.get("replace_list", ()):
        yield entry["key"], entry["value"]
    for entry in node.get("rename_list", ()):
        yield entry["value"], {"class": "COLUMN_REF", "column_names": [entry["key"]["column"]]}


def _nodes_in(tree: Any) -> Iterator[Node]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for branch in tree:
            yield from _nodes_in(branch)
