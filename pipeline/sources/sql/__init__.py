"""Runs a SELECT over rows with DuckDB, and gives back the values that it only passes on as they were."""
