"""The output folder, and the summary of a run."""
