"""The loop that turns requests into results. Imports neither Ray nor Arrow."""
