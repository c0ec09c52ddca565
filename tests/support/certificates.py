"""A certificate authority whose certificates are files."""

from pathlib import Path

import trustme

from rolltap.client import Tls


class Authority:
    def __init__(self, folder):
        self._folder, self._ca = Path(folder), trustme.CA()
        self.file = self._folder / "ca.pem"
        self._ca.cert_pem.write_to_path(self.file)

    def issue(self, name):
        """Settings that trust this authority, and present a new certificate for `name`."""
        issued, cert, key = self._ca.issue_cert(name), self._folder / f"{name}.pem", self._folder / f"{name}.key"
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return Tls(ca=self.file, cert=cert, key=key)
