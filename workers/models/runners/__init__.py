"""The ways to run a model over a step's batch."""
