"""One stage of a peer's run, in a process of its own: `python -m benchmarks.peers FILE`.

The file holds the pickled stage and trial, and then the result. The peer's Python need not have shardgen.
"""

import pickle
import sys
from pathlib import Path

file = Path(sys.argv[1])
stage, trial = pickle.loads(file.read_bytes())
file.write_bytes(pickle.dumps(stage(trial)))
