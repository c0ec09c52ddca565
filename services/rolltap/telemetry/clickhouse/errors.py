"""Classifies, retries and describes the failures of calls to ClickHouse."""

import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from clickhouse_connect.driver.exceptions import ClickHouseError, StreamFailureError
from urllib3.exceptions import HTTPError, ReadTimeoutError

T = TypeVar("T")

# StreamFailureError and HTTPError come from a reply that breaks off.
FAILURES = (ClickHouseError, OSError, StreamFailureError, HTTPError)

# ClickHouse's codes for a statement that collided with another replica's, or reached a replica that lags.
_RACES = {
    57,  # TABLE_ALREADY_EXISTS
    82,  # DATABASE_ALREADY_EXISTS
    286,  # UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE
    289,  # REPLICA_IS_NOT_IN_QUORUM
    517,  # CANNOT_ASSIGN_ALTER
}
_RACE_SECONDS = 10
_TIMEOUT_EXCEEDED = 159
# UNKNOWN_USER, WRONG_PASSWORD, REQUIRED_PASSWORD and AUTHENTICATION_FAILED. Their messages name the user.
_REFUSED_LOGINS = {192, 193, 194, 516}


def outlasting_races(work: Callable[[], T]) -> T:
    """Repeats `work` for a while, if it fails only because another replica is in its way."""
    deadline = time.monotonic() + _RACE_SECONDS
    while True:
        try:
            return work()
        except ClickHouseError as failure:
            if code(failure) not in _RACES or time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(0.01, 0.2))


def timed_out(failure: Exception) -> bool:
    """Whether the server took the statement, and either side then gave up waiting for its end."""
    cause = getattr(failure.__cause__, "reason", failure.__cause__)
    return isinstance(cause, ReadTimeoutError) or code(failure) == _TIMEOUT_EXCEEDED


def describe(failure: Exception) -> str:
    """Describes a failure in one line, without credentials."""
    if code(failure) in _REFUSED_LOGINS:
        return "the user or password was refused"
    # The underlying cause is preferred, because the driver's message for a failed connection has the whole URL.
    cause = getattr(failure.__cause__, "reason", None)
    return str(cause or failure).partition("\n")[0]


def describe_without_data(failure: Exception) -> str:
    """Describes a failure for the log, by its code and name if it has them. ClickHouse's message may quote a row."""
    number = code(failure)
    if number is None or number in _REFUSED_LOGINS:
        return describe(failure)
    names = re.findall(r"\. \(([A-Z][A-Z_]+)\)", str(failure))
    causes = [f"({os.strerror(int(errno))})" for errno in re.findall(r"\berrno: (\d{1,3})\b", str(failure))]
    return " ".join([f"code {number}", *names[-1:], *causes[:1]])


def code(failure: Exception) -> int | None:
    found = re.search(r"\b[Cc]ode:? (\d+)", str(failure))
    return int(found[1]) if found else None
