"""A recording or an image that changes under its path."""

import base64
import io
import os
import shutil

import fsspec
import numpy as np
import pytest
import soundfile

from pipeline.prompts.media import fetching
from pipeline.resume import named_files
from pipeline.resume.named_files import NAMED_FILES, NamedFiles
from pipeline.storage.files import File
from tests.support.commands import CHECKOUT, invoke

FERRY, WINDOW = (CHECKOUT / f"examples/transcription/{name}.ogg" for name in ("ferry", "window"))


@pytest.fixture
def clips(project, zoo):
    project.model, project.overrides = (
        zoo.path("whisper"),
        ["prompt.audio_column=audio", f"prompt.media_roots={project.folder}"],
    )
    project.clips = [project.folder / name for name in ("a.ogg", "b.ogg")]
    for clip in project.clips:
        shutil.copy(FERRY, clip)
    project.write("a.jsonl", [{"id": n, "audio": str(clip)} for n, clip in enumerate([*project.clips] * 2)])
    return project


@pytest.mark.parametrize("keys", [[], ["input.id_column=id"], ["decoding.temperature=1"]])
def test_only_the_rows_of_a_changed_file_are_computed_again(clips, keys):
    clips.overrides += keys
    clips.run()
    for content, num_computed in ((WINDOW, 2), (FERRY, 0)):  # the first answers were set aside
        shutil.copy(content, clips.clips[1])
        os.utime(clips.clips[0])
        summary = clips.run()
        assert (summary.rows, summary.rows_computed, summary.rows_dropped) == (4, num_computed, 0)
        assert clips.run("input.limit=1").rows_kept == 3
        assert clips.run().rows_computed == 0
        clips.assert_holds(clips.fresh())


def test_shards_and_their_merge_take_no_answer_to_a_file_as_it_was(clips):
    def run_shards():
        return sum(clips.run(f"input.shard={shard}").rows_computed for shard in ("0/2", "1/2"))

    assert run_shards() == 4
    shutil.copy(WINDOW, clips.clips[1])
    assert "no answer for 2 rows" in invoke("merge", clips.out).stderr
    assert run_shards() == 2
    assert invoke("merge", clips.out).exit_code == 0
    clips.assert_holds(clips.fresh())
    assert invoke("prune", clips.out).exit_code == 0
    shutil.copy(WINDOW, clips.clips[0])
    assert run_shards() == 2


def two_folders(clips):
    """Equal rows that name a.ogg, each beside a file of its own. The working folder has a third."""
    for name, clip in (("test", FERRY), ("train", WINDOW)):
        (clips.data / name).mkdir()
        shutil.copy(clip, clips.data / name / "a.ogg")
        clips.write(f"{name}/rows.jsonl", [{"audio": "a.ogg"}])
    (clips.folder / "a.ogg").write_text("not a recording")
    clips.overrides.append(f"input.path={clips.data}/*/rows.jsonl")


def test_a_relative_path_belongs_to_its_rows_own_file(clips, monkeypatch):
    two_folders(clips)
    monkeypatch.chdir(clips.folder)
    test, train = (clips.fresh(f"input.path={clips.data}/{name}/rows.jsonl") for name in ("test", "train"))
    assert test != train
    assert clips.fresh() == test + train
    clips.run(f"input.path={clips.data}/test/rows.jsonl")
    (clips.data / "test/a.ogg").unlink()
    (clips.folder / "a.ogg").unlink()
    assert [clips.run().rows_computed for _ in range(2)] == [1, 0]
    clips.assert_holds(test + train)


def test_a_query_over_several_folders_needs_a_path_that_only_one_has(clips):
    two_folders(clips)
    clips.overrides += ["input.query=SELECT * FROM input", "output.max_error_rate=1"]
    assert "a query's row does not say which file it came from" in clips.run().first_error
    (clips.data / "test/a.ogg").unlink()
    assert clips.run().table().to_pylist() == 2 * clips.fresh(f"input.path={clips.data}/train/rows.jsonl")


def test_an_unchanged_file_is_not_read_and_a_missing_one_keeps_its_answers(clips, monkeypatch):
    clips.run()
    shutil.copy(WINDOW, clips.clips[1])
    expected = clips.run().table().to_pylist()
    clips.clips[1].unlink()
    monkeypatch.setattr(File, "content_tag", lambda file: pytest.fail(f"read {file}"))
    assert clips.run().rows_computed == 0
    clips.assert_holds(expected)


def test_a_folder_with_only_paths_in_its_keys_resumes_and_then_notices_changes(clips, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr(NamedFiles, "changes", lambda self, rows, beside: 0)
        clips.run()
    assert not (clips.out / NAMED_FILES).exists()
    parts = clips.parts()
    assert (clips.run().rows_computed, clips.parts()) == (0, parts)
    shutil.copy(WINDOW, clips.clips[0])
    assert clips.run().rows_computed == 2


def test_a_file_in_object_storage_counts_by_its_tag(clips, bucket):
    storage = fsspec.filesystem("s3")
    clips.write("a.jsonl", [{"audio": f"{bucket}/a.ogg"}])
    clips.overrides.append(f"prompt.media_roots={bucket}")
    computed = []
    for content in (FERRY, FERRY, WINDOW):
        storage.pipe_file(f"{bucket}/a.ogg", content.read_bytes())
        computed.append(clips.run().rows_computed)
    assert computed == [1, 0, 1]


def test_a_file_that_was_half_written_when_it_was_read_is_read_again(clips, monkeypatch):
    clips.clips[1].unlink()
    clips.overrides.append("output.max_error_rate=1")
    with_media = fetching.with_media

    def while_writing(*arguments):
        clips.clips[1].write_bytes(FERRY.read_bytes()[:100])
        return with_media(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(fetching, "with_media", while_writing)
        assert clips.run().rows_failed == 2
    shutil.copy(FERRY, clips.clips[1])
    summary = clips.run()
    assert (summary.rows_computed, summary.rows_failed) == (2, 0)


def test_rows_that_were_refused_are_answered_once_their_folder_is_a_root(clips):
    clips.overrides.append("output.max_error_rate=1")
    assert clips.run(f"prompt.media_roots={clips.clips[0]}").rows_failed == 2
    summary = clips.run()
    assert (summary.rows_computed, summary.rows_failed) == (2, 0)


def test_only_the_rows_that_an_older_folder_decoded_otherwise_are_computed_again(clips, monkeypatch):
    soundfile.write(file := io.BytesIO(), np.sin(np.arange(16_000) / 5), 16_000, format="MP3")
    unstated = file.getvalue().replace(b"Xing", bytes(4))
    clips.clips[1].write_bytes(unstated)
    held = [base64.b64encode(content).decode() for content in (unstated, file.getvalue())]
    clips.write("a.jsonl", [{"audio": str(value)} for value in [*clips.clips, *held]])
    with monkeypatch.context() as older:
        older.setattr(named_files, "CONVERTED", "")
        older.setattr(named_files, "is_converted", lambda media: False)
        clips.run()
    summary = clips.run()
    assert (summary.rows_computed, summary.rows_dropped, summary.rows_failed) == (2, 0, 0)
    assert clips.run().rows_computed == 0
