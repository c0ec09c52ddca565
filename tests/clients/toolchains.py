"""Builds the Go and TypeScript clients outside the checkout."""

import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
DEBIAN_GOPATH = "/usr/share/gocode"


def attempt(*command, cwd=None, **environment):
    environment = {name: str(value) for name, value in {**os.environ, **environment}.items()}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)


def output(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Go:
    """On Debian's libraries, so that it needs no module proxy. `example` and `probe` are command lines."""

    def __init__(self, folder):
        self._gopath = f"{folder}:{DEBIAN_GOPATH}"
        self._source = shutil.copytree(ROOT / "clients/go", folder / "src/rolltap")
        self.example, self.probe = [folder / "example"], [folder / "probe"]
        self.run("go", "build", "-o", *self.example, "./example")
        self.run("go", "build", "-o", *self.probe, HERE / "probe.go")

    def run(self, *command):
        return output(*command, cwd=self._source, GO111MODULE="off", GOPATH=self._gopath)


class TypeScript:
    """The probe gets the package as `npm pack` makes it."""

    def __init__(self, folder):
        package = ROOT / "clients/typescript"
        self._source = shutil.copytree(
            package, folder / "source", ignore=shutil.ignore_patterns("node_modules", "dist")
        )
        (folder / "node_modules").symlink_to(package / "node_modules")
        self.run("npm", "run", "build")
        installed = folder / "user/node_modules/rolltap"
        installed.mkdir(parents=True)
        archive = self.run("npm", "pack", "--silent").split()[-1]
        self.run("tar", "-xzf", archive, "--strip-components=1", "-C", installed)
        self.example = ["node", self._source / "dist/example/main.js"]
        self.probe = ["node", shutil.copy(HERE / "probe.mjs", folder / "user")]

    def run(self, *command):
        return output(*command, cwd=self._source)
