"""Makes sure that `jobs`, `pipeline`, `workers` and `cachelib` are ours.

The names are common: users have a `pipeline.py`, and PyPI has a `cachelib`. A wheel has ours inside this
package, and a clone beside it. They are loaded from there, whatever comes first on the import path. This is a package
of its own, under a name that nothing hides, because actors need it before they can import anything else of ours.
"""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

LAYERS = ("cachelib", "workers", "pipeline", "jobs")
MARKER = "SHARDGEN_LAYER"


class HiddenLayerError(ImportError):
    pass


def claim_layers() -> None:
    here = Path(__file__).parent
    root = str(here if (here / LAYERS[0]).is_dir() else here.parent)
    for name in LAYERS:
        if name in sys.modules:
            if not hasattr(module := sys.modules[name], MARKER):
                raise HiddenLayerError(
                    f"the module '{name}' ({module.__file__ or module}) is already imported, and hides shardgen's "
                    "package of that name; rename it, or run shardgen as a command"
                )
            continue
        spec = PathFinder.find_spec(name, [root])
        if spec is None or spec.loader is None:
            raise HiddenLayerError(f"shardgen's package '{name}' is missing from {root}; install shardgen again")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
