"""The two ways a run fails. Both carry a message for the user that names the cause and the fix."""

import difflib
import importlib.util
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from workers.protocol.requests import ErrorKind, RowError


class _Failure(Exception):
    def __init__(self, message: object = "") -> None:
        super().__init__(without_credentials(str(message)))


class JobError(_Failure, ValueError):
    """The job or its input is wrong. The command exits with 2."""


class DamagedOutputError(JobError):
    """The output folder is not what its `_SUCCESS` would promise."""


class RunError(_Failure, RuntimeError):
    """The job is sound but could not be finished. The command exits with 1."""


class BadRowError(Exception):
    """One row cannot be used. It becomes an error row, and the job goes on."""

    def __init__(self, message: str, kind: ErrorKind = "input", is_transient: bool = False) -> None:
        super().__init__(message)
        self.kind, self._is_transient = kind, is_transient

    def row_error(self) -> RowError:
        return RowError(self.kind, str(self), self._is_transient)


@contextmanager
def naming_job_file(path: str) -> Iterator[None]:
    """Says which of several jobs an error is about."""
    try:
        yield
    except (JobError, RunError) as error:
        if str(error).startswith(without_credentials(path)):  # also if the only job has no name
            raise
        raise type(error)(f"{path}: {error}") from error


def suggestion(name: str, known: Iterable[str]) -> str:
    by_folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" (did you mean '{by_folded[nearest[0]]}'?)" if nearest else ""


def missing_column(key: str, name: str, columns: list[str]) -> JobError:
    return JobError(
        f"{key} names the column '{name}', which the input lacks{suggestion(name, columns)}. "
        f"Its columns are: {', '.join(map(repr, columns))}"
    )


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise JobError(
            f"{purpose} need {' and '.join(missing)}: run `pip install {' '.join(missing)}` on every node, "
            f"or install shardgen with its [{extra}] extra"
        )


def first_line(error: BaseException) -> str:
    return without_credentials(str(error).strip().partition("\n")[0]) or type(error).__name__


def without_credentials(text: str) -> str:
    """Hides the user, password and query of every URL in `text`."""
    return re.sub(r"""\w{0,16}://\S*[^\s'",:;.)]""", lambda match: url_without_credentials(match[0]), text)


def url_without_credentials(url: str) -> str:
    """The same for one URL, whose secrets may hold spaces. A local path stays as it is."""
    # A password may hold both "/" and "@". A port, or the "::" of chained URLs, begins none.
    url = re.sub(r"(?<=://)[^/:\[]*:(?!\d+[/?#]|:)[^@]*@([^/?#]*@)?", "***@", url)
    url = re.sub(r"(?i)(https?://)[^/?#]+@", r"\1***@", url)
    url = re.sub(r"(?i)(https?://[^?#]*[?#]).+", r"\1***", url)
    return re.sub(r"(://[^?]+\?).*=.*", r"\1***", url)  # outside HTTP, a lone "?" is a wildcard
