import sys


def count_python_calls(action):
    """Calls of Python and C functions: a measure of the host's work that does not depend on the clock."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        action()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")
