"""Why a page cannot be shown, and what its visitor can do."""

from rolltap import client


class Problem(Exception):
    def __init__(self, status: int, title: str, advice: str) -> None:
        super().__init__(title)
        self.status, self.title, self.advice = status, title, advice


def bad_address(advice: str) -> Problem:
    return Problem(400, "This address is not valid", advice)


def explain(failure: client.RolltapError, address: str) -> Problem:
    """The page for an error of the telemetry service at `address`."""
    cause = str(failure).rstrip(".") + "."
    if isinstance(failure, client.UnauthenticatedError | client.PermissionDeniedError):
        advice = "Start `rolltap ui` with that service's ROLLTAP_TOKEN and, if it has one, ROLLTAP_ADMIN_TOKEN."
        return Problem(502, "The telemetry service refuses the UI", advice)
    if isinstance(failure, client.NotFoundError):
        advice = "A record is stored a moment after its rollout ends, and stays until it is deleted or expires."
        return Problem(404, "This is not in the store", f"{cause} {advice}")
    if failure.reason == "OVERLOADED":
        return Problem(503, "The telemetry service is busy", f"{cause} Try again.")
    if failure.reason == "QUERY_LIMIT" or isinstance(failure, client.DeadlineError):
        return Problem(504, "This page needs too much of the store", f"{cause} Choose one run, or fewer steps.")
    if isinstance(failure, client.UnavailableError):
        advice = "Start it with `rolltap telemetry`, or check the UI's --telemetry and TLS flags."
        return Problem(503, f"The telemetry service at {address} does not answer", f"{cause} {advice}")
    if failure.reason == "INVALID_FIELD" and failure.field == "request_id":
        return bad_address(cause)
    advice = "Check that the UI and the telemetry service are of one release."
    return Problem(502, "The telemetry service could not answer", f"{cause} {advice}")
