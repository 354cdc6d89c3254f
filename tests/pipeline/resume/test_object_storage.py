import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import shardgen
from pipeline.errors import url_without_credentials, without_credentials
from pipeline.storage import retry
from shardgen import Job, RunError
from tests.support.commands import invoke
from tests.support.projects import rows
from tests.support.s3 import SECRET


@pytest.fixture
def remote(project, bucket, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0)
    project.overrides = [f"input.path={bucket}/in", f"output.path={bucket}/out"]
    upload(bucket, "a", range(10))
    return project


def upload(bucket, name, numbers):
    with fsspec.open(f"{bucket}/in/{name}.parquet", "wb") as file:
        pq.write_table(pa.Table.from_pylist(rows(numbers)), file)


@pytest.mark.slow
def test_a_job_is_topped_up_on_s3_through_transient_errors(remote, bucket, s3, caplog):
    count = itertools.count(1)

    def now_and_then(request):
        is_counted = "/in" not in request["PATH_INFO"] + request["QUERY_STRING"] or "HTTP_RANGE" in request
        return (
            ("500 Oops", "Hiccup")
            if is_counted and request["REQUEST_METHOD"] != "HEAD" and next(count) % 9 == 0
            else None
        )

    s3.refusal = now_and_then
    assert remote.run().rows_computed == 10
    upload(bucket, "a", [*range(10), 30])
    upload(bucket, "b", range(10, 20))
    summary = remote.run()
    assert "trying again" in caplog.text
    s3.refusal = lambda request: (
        ("403 Forbidden", "AccessDenied") if "HTTP_RANGE" in request and "/in/" in request["PATH_INFO"] else None
    )
    assert remote.run().rows_reused == 21, "an unchanged object was read"

    s3.refusal = lambda request: None
    assert (summary.rows_computed, summary.table().to_pylist()) == (11, remote.fresh())
    storage = fsspec.filesystem("s3", skip_instance_cache=True)
    assert pq.read_table(f"{bucket[5:]}/out", filesystem=storage).num_rows == 21
    files = storage.cat(storage.find(f"{bucket}/out"))
    assert f"{bucket[5:]}/out/_SUCCESS" in files
    assert not [name for name, content in files.items() if SECRET.encode() in content or "/staged/" in name]
    assert json.loads(invoke("status", f"{bucket}/out", "--json").stdout)["state"] == "succeeded"


@pytest.mark.slow
def test_shards_start_together_and_are_merged_on_s3(remote, bucket):
    jobs = [Job(**remote.settings(f"input.shard={shard}")) for shard in ("0/2", "1/2")]
    with ThreadPoolExecutor(2) as threads:
        assert sum(summary.rows for summary in threads.map(shardgen.run, jobs)) == 10
    assert shardgen.peek(f"{bucket}/out")["answers"] == 10
    assert shardgen.merge(f"{bucket}/out").table().to_pylist() == remote.fresh()
    assert "2 merged shards" in invoke("prune", f"{bucket}/out").stdout


@pytest.mark.parametrize(("status", "code"), [("500 Oops", "Outage"), ("403 Forbidden", "AccessDenied")])
@pytest.mark.slow
def test_a_lasting_failure_is_explained_and_resumable(remote, s3, status, code):
    s3.refusal = lambda request: (
        (status, code) if request["PATH_INFO"].endswith(".parquet") and request["REQUEST_METHOD"] == "PUT" else None
    )
    result = invoke("run", remote.job_file())
    assert result.exit_code == 1
    assert code in result.stderr.splitlines()[-1]
    s3.refusal = lambda request: None
    assert remote.run().rows_reused == 10


@pytest.mark.slow
def test_a_run_that_loses_the_store_waits_for_it_only_once(remote, s3, asked, monkeypatch):
    monkeypatch.setattr("pipeline.output.lease.HEARTBEAT_SECONDS", 999)
    attempts = []
    s3.refusal = lambda request: attempts.append(request["PATH_INFO"]) or ("500 Oops", "Outage") if asked else None
    with pytest.raises(RunError, match="check the storage"):
        remote.run()
    assert retry.MAX_ATTEMPTS <= len(attempts) <= retry.MAX_ATTEMPTS + 3


def test_a_missing_bucket_is_not_created(remote):
    result = invoke("run", remote.job_file("output.path=s3://no-such-bucket/out"))
    assert result.exit_code in (1, 2)
    assert "bucket" in result.stderr
    assert not fsspec.filesystem("s3", skip_instance_cache=True).exists("no-such-bucket")


def test_credentials_in_a_url_reach_no_file_and_no_log(remote, bucket):
    signed = fsspec.filesystem("s3").url(f"{bucket}/in/a.parquet")
    result = invoke("run", remote.job_file(f"input.path={signed}", f"output.path={remote.out}"))
    assert result.exit_code == 0, result.stderr
    assert "Signature" in signed
    assert b"Signature" not in b"".join(remote.files().values()) + result.output.encode()

    result = invoke("run", remote.job_file(f"output.path=s3://dummy:{SECRET}@bucket/out"))
    assert (result.exit_code, "Secret" in result.output) == (2, False)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:pa/ss@host/a", "sftp://***@host/a"),
        ("https://token@host/a.csv?sig=1&b=2", "https://***@host/a.csv?***"),
        ("hf://datasets/owner/name@main/a?.csv", None),
        ("http://bob:p@SECRET@host/a.jsonl", "http://***@host/a.jsonl"),
        ("https://host/a.jsonl?SECRET", "https://host/a.jsonl?***"),
        ("https://host/a.jsonl#SECRET", "https://host/a.jsonl#***"),
        ("zip://a.csv::https://bob:it's@host/a.zip?SECRET", "zip://a.csv::https://***@host/a.zip?***"),
        ("abfs://box@account.net/a.csv?sv=1&sig=SECRET", "abfs://box@account.net/a.csv?***"),
        ("http://host:8080/me@home", None),
        ("http://[::1]:8080/me@home", None),
    ],
)
def test_what_is_hidden_of_a_url(url, shown):
    assert url_without_credentials(url) == (shown or url)
    assert without_credentials(f"cannot read '{url}': 503") == f"cannot read '{shown or url}': 503"


def test_a_listing_that_fails_is_not_a_missing_input(remote, s3):
    s3.refusal = lambda request: ("500 Oops", "Outage") if "/in" in request["PATH_INFO"] else None
    with pytest.raises(RunError, match="check the storage"):
        remote.run()


class SlowCopies(MemoryFileSystem):
    """Like Azure: a copy is empty at first, and is finished later from a source that must still exist."""

    protocol, unfinished = "slow", {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("slow://"))

    def cp_file(self, source, target):
        self.info(source)
        self.pipe_file(target, b"")
        self.unfinished[target] = source

    def info(self, path, **options):
        seen = super().info(path, **options)
        if source := self.unfinished.pop(path, None):
            self.pipe_file(path, self.cat_file(source))
        return seen


def test_a_staged_file_stays_until_its_copy_is_whole(project, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0)
    fsspec.register_implementation("slow", SlowCopies, clobber=True)
    project.write("a.jsonl", rows(range(10)))
    assert project.run("output.path=slow://copies/out").table().to_pylist() == project.fresh()
    assert not SlowCopies.unfinished


@pytest.mark.slow
def test_removed_rows_a_trial_and_prune_on_s3(remote, bucket):
    remote.run()
    upload(bucket, "a", range(1, 12))
    assert remote.run("input.limit=10").output == f"{bucket}/out/_last_trial"
    summary = remote.run()
    assert (summary.rows_computed, summary.rows_dropped) == (1, 1)
    storage = fsspec.filesystem("s3", skip_instance_cache=True)
    assert pq.read_table(f"{bucket[5:]}/out/_removed", filesystem=storage)["id"].to_pylist() == [0]
    assert invoke("prune", f"{bucket}/out").exit_code == 0
    storage.invalidate_cache()
    assert not [name for name in storage.find(f"{bucket}/out") if "_removed" in name or "_last_trial" in name]
