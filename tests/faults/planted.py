"""Bugs that no undisturbed run shows. With one planted, the kill points must fail."""

import io

from pipeline.cluster.dispatcher import PoisonRowSearch
from pipeline.output import names
from pipeline.output.lease import Lease


def write_in_place(patch):
    def write(lease, name, content):
        lease.store.put(name, io.BytesIO(content) if isinstance(content, bytes) else content)

    patch.setattr(Lease, "write", write)


def forget_a_dead_actors_row(patch):
    real = PoisonRowSearch.bisect
    patch.setattr(PoisonRowSearch, "bisect", lambda search, shard, was_alone: real(search, shard[1:], was_alone))


def keep_the_success_marker(patch):
    patch.setattr(names, "RESULT_FILES", tuple(set(names.RESULT_FILES) - {names.SUCCESS}))


BUGS = {bug.__name__: bug for bug in (write_in_place, forget_a_dead_actors_row, keep_the_success_marker)}
