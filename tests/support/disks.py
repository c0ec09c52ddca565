"""A small tmpfs, in a mount namespace of the test's own."""

import subprocess
from contextlib import suppress
from pathlib import Path

from rolltap.cli.children import Child


class Disk:
    def __init__(self, stack, folder, mb):
        folder.mkdir()
        script = f'mount -t tmpfs -o size={mb}m tmpfs "$0" && echo mounted && exec cat'
        command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, folder]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"mounted\n"
        self.folder = folder
        self._enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        self._stack = stack
        self._filler = Path(f"/proc/{holder.pid}/root{folder}/filler")

    def fill(self):
        """Takes every free byte, as another program would."""
        with suppress(OSError), self._filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))

    def start(self, name, *flags):
        """Starts a service with its --data-dir on this disk."""
        enter = self._enter

        class OnDisk(Child):
            def _program(self):
                return [*enter, *super()._program()]

        child = OnDisk(name, [*flags, "--port", 0, "--data-dir", self.folder / "data"])
        self._stack.callback(child.stop)
        return child
