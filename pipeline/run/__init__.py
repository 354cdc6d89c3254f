"""One run of a job: prepare, plan, feed, loop, finish. `driver.py` takes it through those steps."""
