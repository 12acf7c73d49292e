"""Reading and writing small files, without pathlib, which is slow to import."""

import os

_RECORD_BYTES = 2048


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


def overwrite(path: str, text: str) -> None:
    """Write in place, padded to a fixed length. Only the first write needs space, so later ones survive a full disk."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, text.encode()[:_RECORD_BYTES].ljust(_RECORD_BYTES))
    finally:
        os.close(descriptor)


def write_atomically(path: str, text: str) -> None:
    write(f"{path}.new", text)
    os.replace(f"{path}.new", path)
