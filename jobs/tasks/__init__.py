"""The kinds of job: what each asks of the engine, and which columns it makes of the answer."""
