"""Tries a download again, ever more slowly, when a server or the network fails for a while."""

import sys
from collections.abc import Callable, Iterator
from http.client import HTTPException

import tenacity

ATTEMPTS = 12
BACK_OFF = tenacity.wait_exponential_jitter(1, max=120)  # 10 minutes in all; the hub's rate limits last 5


def retrying(what: str, is_transient: Callable[[BaseException], bool]) -> tenacity.Retrying:
    def say(state: tenacity.RetryCallState) -> None:
        cause = " ".join(str(state.outcome and state.outcome.exception()).split())[:150]
        print(f"{what} failed ({cause}); trying again in {state.upcoming_sleep:.0f} s", file=sys.stderr)

    stop, retry = tenacity.stop_after_attempt(ATTEMPTS), tenacity.retry_if_exception(is_transient)
    return tenacity.Retrying(stop=stop, wait=BACK_OFF, retry=retry, before_sleep=say, reraise=True)


def is_busy_or_cut(error: BaseException) -> bool:
    """Say whether a server that exists was too busy, or broke off. Libraries wrap such errors in their own."""
    for each in _causes(error):
        if status := getattr(getattr(each, "response", None), "status_code", None):
            return status in (408, 429) or status >= 500
        if isinstance(each, ConnectionResetError | BrokenPipeError | TimeoutError | HTTPException):
            return True
    return False


def may_be_the_network(error: BaseException) -> bool:
    """Say whether reading a file that a server has listed may work later. A cut reply can look like anything."""
    statuses = [getattr(getattr(each, "response", None), "status_code", None) for each in _causes(error)]
    return is_busy_or_cut(error) or (isinstance(error, OSError | ValueError) and not any(statuses))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        for wrapped in error.args:  # where requests and urllib3 keep them
            yield from _causes(wrapped) if isinstance(wrapped, BaseException) else ()
        error = error.__cause__ or error.__context__
