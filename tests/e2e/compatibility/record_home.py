"""Prints a home as the installed Apportion writes it, with the URLs that it issued. To record a release:

    python tests/e2e/compatibility/record_home.py DUMP > tests/e2e/compatibility/releases/NAME/home.json

DUMP names the release's folder in tests/integration/stored/fixtures, which stands in for Postgres's own files. Logs,
JetStream's store and compiled code are left out. The home's path and its ports are replaced by placeholders.

The passwords and the key that it prints belong to a temporary home, which is deleted. They protect nothing.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

APPORTION = sys.executable, "-m", "apportion_cli"
FILES = "*.json", "*.url", "*.conf", "*.lock", "nats/*.json", "nats/*.conf", "tls/*"
CREDENTIALS = {
    "vision-team": ["--role", "submitter", "--queue", "vision"],
    "dashboard": ["--role", "viewer"],
    "operator": ["--role", "admin"],
    "gpu-01": ["--role", "agent"],
    "simulator": ["--role", "simulator"],
    "revoked": ["--role", "viewer"],
}


def record(home, dump):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = {"nats": one.getsockname()[1], "postgres": other.getsockname()[1]}
    for name, port in ports.items():
        (home / f"{name}.json").write_text(json.dumps({"port": port, "password": f"test_only_{name}"}, separators=",:"))
        (home / f"{name}.json").chmod(0o600)
    with running_up():
        make_valid_at_any_date(home / "tls" / "127.0.0.1.pem", home / "tls" / "127.0.0.1.key")
    with running_up():
        issued = {name: command("credential", "issue", name, *options) for name, options in CREDENTIALS.items()}
        command("credential", "revoke", "revoked")

    def portable(text):
        for name, port in ports.items():
            text = text.replace(f":{port}", f":<{name} port>")
        return text.replace(str(home), "<home>")

    files = sorted(file for pattern in FILES for file in home.glob(pattern))
    return {
        "note": "Every password and key here is a throwaway value for tests. record_home.py wrote this file.",
        "dump": dump,
        "issued": {name: portable(url) for name, url in issued.items()},
        "files": {str(file.relative_to(home)): portable(file.read_text()) for file in files},
    }


def command(*arguments):
    return subprocess.check_output([*APPORTION, *arguments], text=True).strip()


@contextmanager
def running_up():
    with subprocess.Popen([*APPORTION, "up", "--tls", "--no-agent"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("ready")
            yield
        finally:
            process.send_signal(signal.SIGTERM)


def make_valid_at_any_date(file, key_file):
    """Sign the certificate again with other dates, and nothing else changed, so that the record never expires."""
    old = x509.load_pem_x509_certificate(file.read_bytes())
    new = x509.CertificateBuilder(old.issuer, old.subject, old.public_key(), old.serial_number)
    new = new.not_valid_before(datetime(2000, 1, 1, tzinfo=UTC)).not_valid_after(datetime(2999, 1, 1, tzinfo=UTC))
    for extension in old.extensions:
        new = new.add_extension(extension.value, extension.critical)
    key = serialization.load_pem_private_key(key_file.read_bytes(), None)
    file.write_bytes(new.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))


if __name__ == "__main__":
    for variable in [name for name in os.environ if name.startswith("APPORTION_")]:
        del os.environ[variable]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["APPORTION_HOME"] = folder
        print(json.dumps(record(Path(folder), sys.argv[1]), indent=1))
