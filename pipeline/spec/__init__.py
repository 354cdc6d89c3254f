"""The job: its keys, and how it is read from a file and the command line."""
