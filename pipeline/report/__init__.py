"""`_report.html`: one page about a run, with no scripts and nothing to fetch."""
