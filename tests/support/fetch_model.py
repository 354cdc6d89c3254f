"""`python fetch_model.py NAME [HEAD]` downloads a model as a run does, so a mirror need not list repositories."""

import sys

from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from workers.checkpoints.hub import fetch_weights

if __name__ == "__main__":
    models = resolve_models(ModelSpec(name=sys.argv[1]), *sys.argv[2:])
    fetch_weights(models.target)  # last, since the weights mark the download as whole
