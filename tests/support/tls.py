"""A certificate for tests."""

import subprocess


def certificate(folder):
    """Self-signed, for the loopback addresses that tests use. Returns it and its key."""
    files = folder / "tls.crt", folder / "tls.key"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    names = ["-addext", "subjectAltName=IP:127.0.0.1,IP:127.0.7.1"]
    output = ["-out", files[0], "-keyout", files[1]]
    subprocess.run(["openssl", *request, *names, *output], check=True, capture_output=True)
    return files
