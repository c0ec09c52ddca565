"""Installs rolltap into an engine's image, and replaces nothing that the image has.

Usage: python3 install_beside_engine.py WHEEL PINS
"""

import subprocess
import sys
import tempfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

# The image supplies the rest of the worker: torch, transformers and safetensors. pip must not resolve torch, because
# the engines' images hold a newer NCCL than torch asks for.
EXTRAS = "serving,traces"


def constraint(pin: str) -> str:
    """Holds an installed package at its version. Another gets its pin, or the newest older release that fits."""
    name, pinned = pin.split("==")
    try:
        return f"{name}=={version(name)}"
    except PackageNotFoundError:
        return f"{name}<={pinned}"


def main(wheel: str, pins: str) -> int:
    lines = [constraint(line) for line in Path(pins).read_text().splitlines() if not line.startswith("#")]
    with tempfile.NamedTemporaryFile("w") as constraints:
        print(*lines, sep="\n", file=constraints, flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--constraint", constraints.name]
        return subprocess.call([*pip, f"{wheel}[{EXTRAS}]"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
