"""What can go wrong in a call to ClickHouse."""

import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from clickhouse_connect.driver.exceptions import ClickHouseError, StreamFailureError
from urllib3.exceptions import HTTPError

T = TypeVar("T")

# The last two come from a reply that breaks off.
FAILURES = (ClickHouseError, OSError, StreamFailureError, HTTPError)

# ClickHouse's codes for a statement that met another's, or reached a replica that lags.
_RACES = {
    57,  # TABLE_ALREADY_EXISTS
    82,  # DATABASE_ALREADY_EXISTS
    286,  # UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE
    289,  # REPLICA_IS_NOT_IN_QUORUM
    517,  # CANNOT_ASSIGN_ALTER
}
_RACE_SECONDS = 10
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


def describe(failure: Exception) -> str:
    """One line, without credentials."""
    if code(failure) in _REFUSED_LOGINS:
        return "the user or password was refused"
    # The driver's own line for a failed connection has the request's URL, with every setting in it.
    cause = getattr(failure.__cause__, "reason", None)
    return str(cause or failure).partition("\n")[0]


def describe_without_data(failure: Exception) -> str:
    """For logs. ClickHouse's own message may quote a row, so an error that has a code is given by its code and name."""
    number = code(failure)
    if number is None or number in _REFUSED_LOGINS:
        return describe(failure)
    names = re.findall(r"\. \(([A-Z][A-Z_]+)\)", str(failure))
    causes = [f"({os.strerror(int(errno))})" for errno in re.findall(r"\berrno: (\d{1,3})\b", str(failure))]
    return " ".join([f"code {number}", *names[-1:], *causes[:1]])


def code(failure: Exception) -> int | None:
    found = re.search(r"\b[Cc]ode:? (\d+)", str(failure))
    return int(found[1]) if found else None
