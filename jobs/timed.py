"""Runs users' regular expressions under a time limit.

Only a signal stops Python's `re`, and only a main thread gets signals, so the calls go to a helper process.
Engines that have a timeout of their own read some patterns differently.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

MAX_SECONDS = 2  # of CPU time, for one text

Result = TypeVar("Result")


class TimeLimitError(Exception):
    """Its argument is the text that took too long."""


class _Helper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, question: Any) -> Any:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._process = _start()
            assert self._process.stdin
            assert self._process.stdout
            try:
                pickle.dump(question, self._process.stdin)
                self._process.stdin.flush()
                return pickle.load(self._process.stdout)
            except BaseException:  # its late answer must not be taken for the next question's
                self._stop()
                raise

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()


_helper = _Helper()


def map_timed(function: Callable[[str, str], Result], pattern: str, texts: Sequence[str]) -> list[Result]:
    """`function(pattern, text)` for each text. The helper imports the function's module, which should be light."""
    answer = _helper.ask((function, pattern, texts, MAX_SECONDS)) if texts else []
    if isinstance(answer, Exception):
        raise answer
    return list(answer)


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", "-c", f"from {__name__} import _serve; _serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C is for the driver; the helper ends with its pipe
    )


def _serve() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    while True:
        try:
            function, pattern, texts, seconds = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):  # the driver has ended
            return
        answer: Any
        try:
            answer = [_call(function, pattern, text, seconds) for text in texts]
        except Exception as error:
            answer = error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _call(function: Callable[[str, str], Result], pattern: str, text: str, seconds: float) -> Result:
    def give_up(*_: Any) -> NoReturn:
        raise TimeLimitError(text)

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        return function(pattern, text)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
