"""What a reader finds in an output folder and beside it, and what must hold of that."""

import json
import re
from collections import Counter
from posixpath import basename, dirname

import pyarrow as pa
import pyarrow.parquet as pq

FIGURES = ("rows", "rows_failed", "rows_kept", "rows_cut_off", "errors", "metrics", "succeeded")
WORK_IN_PROGRESS = re.compile(r"_state/(staged|pending)/|(^|/)\.")


class Outcome:
    def __init__(self, files):
        """`files` has the content of each, by its path from the folder that holds `out` and the exports."""
        self._files = files
        self.listed = {}  # by output folder: the rows that its manifest names, in order
        for name in files:
            if basename(name) == "_manifest.json":
                parts = json.loads(files[name])["parts"]
                paths = [f"{dirname(name)}/{part['name']}" for part in parts]
                if all(path in files for path in paths) or not re.search("_shards|_last_trial", name):
                    self.listed[dirname(name)] = [row for path in paths for row in self._rows(path)]
        self.exports = {name: files[name] for name in files if not re.match(r"out/|(.*/)?[._]", name)}

    def globbed(self, folder):
        """As `*.parquet` reads it."""
        paths = [name for name in self._files if dirname(name) == folder and name.endswith(".parquet")]
        return Counter(repr(row) for path in paths for row in self._rows(path))

    def check_is_readable(self, before, after):
        """At any moment of a command that leads from one outcome to the other."""
        for folder, rows in self.listed.items():
            # Without an id, a kept copy of a value may equal a row that is still in the input.
            earlier, later = (Counter(map(repr, each.listed.get(folder, []))) for each in (before, after))
            for row, count in Counter(map(repr, rows)).items():
                assert count <= max(1, earlier[row], later[row]), f"the manifest of {folder} lists {row} twice"
        if "out/_SUCCESS" in self._files:
            assert self.globbed("out") in (before.globbed("out"), after.globbed("out")), "_SUCCESS is on other rows"
        for name, content in self.exports.items():
            assert content in (before.exports.get(name), after.exports.get(name)), f"{name} is half written"
        if "by_day/_SUCCESS" in self._files:
            assert self._partitions() in (before._partitions(), after._partitions()), "by_day is half replaced"

    def check_equals(self, expected, has_same_history):
        for folder in {"out", *expected.listed} if has_same_history else {"out"}:
            _check_rows(self.listed.get(folder, []), expected.listed.get(folder, []), f"the manifest of {folder}")
            assert self.globbed(folder) == expected.globbed(folder), f"{folder} holds other rows than its manifest"
            assert self._figures(folder) == expected._figures(folder), f"the summary of {folder} differs"
        assert self.exports == expected.exports, "the exports differ"
        assert self._markers() == expected._markers(), f"the markers are {self._markers()}"
        assert not (left := list(filter(WORK_IN_PROGRESS.search, self._files))), f"files are left over: {left}"
        if has_same_history:
            assert self.globbed("out/_removed") == expected.globbed("out/_removed"), "_removed differs"

    def check_has_each_row_once(self, command):
        """Against the input itself, in case the undisturbed run is wrong too."""
        samples = command.settings.get("decoding", {}).get("n", 1)
        wanted = [row["id"] for _, rows in sorted(command.files.items()) for row in rows for _ in range(samples)]
        _check_rows([row["id"] for row in self.listed["out"]], wanted, "the ids")

    def _rows(self, path):
        return pq.ParquetFile(pa.BufferReader(self._files[path])).read(use_threads=False).to_pylist()

    def _figures(self, folder):
        summary = json.loads(self._files.get(f"{folder}/_summary.json", "{}"))
        return {name: summary.get(name) for name in FIGURES}

    def _markers(self):
        return {name for name in self._files if re.fullmatch(r"(out|by_day)/_(SUCCESS|TRIAL|report.html)", name)}

    def _partitions(self):
        return {name: content for name, content in self.exports.items() if name.startswith("by_day/")}


def _check_rows(found, expected, what):
    extra, missing = (Counter(map(repr, a)) - Counter(map(repr, b)) for a, b in [(found, expected), (expected, found)])
    assert not extra, f"{what}: {extra.total()} rows are wrong or repeated, as {min(extra)}; {list(missing)[:1]} lacks"
    assert not missing, f"{what}: {missing.total()} rows are lost, as {min(missing)}"
    assert repr(found) == repr(expected), f"{what}: the rows are in another order"
