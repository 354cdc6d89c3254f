"""`_manifest.json`: which parts are the output. Replacing this one file is the only commit."""

from typing import Any

from pydantic import BaseModel, ValidationError

from pipeline.output.names import MANIFEST
from pipeline.storage.store import Store, damaged


class HiddenColumns(BaseModel, frozen=True):
    """A parquet file in `_state` with a part's rows, and the columns that reruns need but the part leaves out."""

    names: list[str]
    digest: str
    stamp: str | None


class PartEntry(BaseModel, frozen=True):
    name: str
    rows: int
    bytes: int
    slot: int  # of the input file that its rows came from
    index: int  # among that file's parts
    checksum: str | None  # of those input rows; None for rows that are kept but no longer read
    layout: str  # names its schema, and the settings of columns that are derived from answers
    errors: dict[str, int] = {}  # failed input rows by cause
    first_error: str | None = None
    # The earliest folders have none of these three.
    digest: str | None = None  # of its bytes
    keys_digest: str | None = None
    stamp: str | None = None  # changes when the file does; while it has not, the digest is not checked
    # Format version 2.
    hidden: HiddenColumns | None = None
    omitted: list[str] = []  # columns of the input that are stored nowhere
    num_question_keys: int | None = None  # in a job with questions, a row has a key for each answer
    # Format version 3.
    keys_version: int = 0  # see `resume/version_2.py`


class FileEntry(BaseModel, frozen=True):
    url: str
    slot: int
    stamp: str | None  # changes when the file does; None if the file must be read to tell
    rows: int
    columns: str  # its own schema
    checksums: list[str]  # of the rows for each of its parts
    may_have_widened_keys: bool = True  # see `resume/version_1.py`


class Manifest(BaseModel, frozen=True):
    results_id: str = ""  # as in `_job.json`
    run: int = 0
    is_complete: bool = False
    parts: list[PartEntry] = []
    # Finished, but hidden until they can all replace their predecessors.
    pending: list[PartEntry] = []
    removed: list[PartEntry] = []  # in `_removed/`: rows that have left the input
    files: list[FileEntry] = []
    columns: str | None = None  # the input's columns in every part
    job_record: dict[str, Any] | None = None  # a spare copy of `_job.json`

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    @classmethod
    def read(cls, store: Store) -> "Manifest":
        try:
            return cls.model_validate(store.read_json(MANIFEST) or {})
        except ValidationError as error:
            raise damaged(store, MANIFEST, error) from None
