"""Checks that the installed engine has the classes and functions that a backend plugs into."""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version

from rolltap.serving.process.startup import StartupError


def check_hook_points(package: str, tested: str, points: Mapping[str, Sequence[str]]) -> None:
    """`points` maps each "module:name" to the parameters that the backend passes to it or reads from it."""
    for point, parameters in points.items():
        try:
            found = pkgutil.resolve_name(point)
        except (ImportError, AttributeError) as failure:
            raise missing_hook_point(package, tested, f"{point} ({failure})") from None
        if lacking := [name for name in parameters if name not in inspect.signature(found).parameters]:
            raise missing_hook_point(package, tested, f"parameter {lacking[0]!r} of {point}")


def missing_hook_point(package: str, tested: str, point: str) -> StartupError:
    return StartupError(
        f"{package} {version(package)} has no {point}, which --backend {package} needs: install {package}=={tested}"
    )
