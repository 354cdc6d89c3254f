"""Bugs that no undisturbed run shows. With one planted, the kill points must fail."""

import io

from pipeline.cluster.dispatcher import PoisonRowSearch
from pipeline.output import cleanup
from pipeline.output.lease import Lease
from pipeline.output.names import SUCCESS
from pipeline.resume import writer


def write_in_place(patch):
    def write(lease, name, content):
        lease.store.put(name, io.BytesIO(content) if isinstance(content, bytes) else content)

    patch.setattr(Lease, "write", write)


def forget_a_dead_actors_row(patch):
    real = PoisonRowSearch.bisect
    patch.setattr(PoisonRowSearch, "bisect", lambda search, shard, was_alone: real(search, shard[1:], was_alone))


def sweep_only_at_the_end(patch):
    """And only if this run had something to write."""
    real = writer.OutputWriter._publish

    def publish(output, *arguments):
        patch.setattr(writer, "remove_unlisted", cleanup.remove_unlisted if output._has_begun else lambda *_: 0)
        return real(output, *arguments)

    patch.setattr(writer.OutputWriter, "_publish", publish)


def keep_the_success_marker(patch):
    patch.setattr("pipeline.output.names.RESULT_FILES", tuple(set(writer.names.RESULT_FILES) - {SUCCESS}))


BUGS = {
    bug.__name__: bug
    for bug in (write_in_place, forget_a_dead_actors_row, sweep_only_at_the_end, keep_the_success_marker)
}
