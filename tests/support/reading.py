"""What the readers make of an input, and what an exported CSV file holds."""

import csv

from pipeline.sources.discovery import open_input
from pipeline.sources.values import values_as_written
from pipeline.spec.input import InputSpec


def batches_of(data):
    batches = [batch for source in data.sources for batch in data.read(source)]
    assert all(batch.table.schema.equals(data.schema) for batch in batches)
    assert data.num_rows in (None, sum(map(len, batches)))
    return batches


def rows_of(data):
    return [row for batch in batches_of(data) for row in batch.table.to_pylist()]


def read(path=None, data=None, **keys):
    """As the output gets them."""
    return rows_of(open_input(InputSpec(path=path, **keys), data))


def read_as_written(path=None, data=None, **keys):
    """As prompts get them."""
    opened = open_input(InputSpec(path=path, **keys), data)
    return [row for batch in batches_of(opened) for row in values_as_written(batch, opened.schema.names)]


def faults(path, **keys):
    (source,) = open_input(InputSpec(path=path, **keys)).sources
    return [fault for batch in source.read() for fault in batch.faults.items()]


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def exported_ids(path="all.csv"):
    return [int(row[0]) for row in read_csv(path)[1:]]
