"""Refuses an output folder that a run could not write, or where it would destroy something."""

from pipeline.errors import JobError
from pipeline.output.integrity import refuse_stray_parquet
from pipeline.output.names import JOB, MANIFEST, PART, SWEEP
from pipeline.storage.files import File
from pipeline.storage.store import Store

RAY_JOB_FOLDER = "/runtime_resources/working_dir_files/"
MARKS = {JOB: b"format_version", MANIFEST: b"results_id"}  # other tools use these file names too


def check_inputs_are_outside(store: Store, inputs: list[File]) -> None:
    folder = store.file("").real_location
    if any(file.real_location.startswith(f"{folder}/") for file in inputs):
        raise JobError(f"output.path ({store}) holds files of the input; give the output a folder of its own")


def open_folder(url: str) -> Store:
    store = Store(url)
    if store.is_local and RAY_JOB_FOLDER in store.file("").real_location + "/":
        raise JobError(
            f"output.path ({store}) is in the Ray job's temporary working folder, which Ray deletes; "
            "give an absolute path on shared storage, or a URL such as s3://bucket/out"
        )
    if store.is_file():
        raise JobError(f"output.path ({store}) is a file; name a folder")
    store.check_is_writable(f"output.path ({store})")
    return store


def check_is_ours(store: Store) -> None:
    names = store.sizes()
    if SWEEP in names:
        raise JobError(f"output.path ({store}) holds the runs of a sweep, and this job has none; name another folder")
    has_state = "_state" in names
    is_ours = any(name in names and (has_state or mark in store.read(name)) for name, mark in MARKS.items())
    visible = [name for name in names if name == JOB or not name.startswith((".", "_"))]
    if not is_ours and (foreign := [name for name in visible if not (has_state and PART.fullmatch(name))]):
        raise JobError(f"output.path ({store}) holds other files, such as {foreign[0]}; name a new or empty folder")
    refuse_stray_parquet(store)
