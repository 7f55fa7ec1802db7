"""Certificates for tests, from the openssl program."""

import subprocess

from tests.harness import needs


def make(directory, name, signer=None, names="DNS:localhost,IP:127.0.0.1"):
    """Returns the paths of a new certificate and its key.

    Without a signer, the certificate is self-signed and may sign others.
    """
    cert, key = directory / f"{name}.crt", directory / f"{name}.key"
    command = [needs.program("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-addext", f"subjectAltName={names}", "-out", cert, "-keyout", key]
    if signer:
        command += ["-CA", signer[0], "-CAkey", signer[1], "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def flags(pair):
    return f"--tls-cert-file={pair[0]}", f"--tls-key-file={pair[1]}"
