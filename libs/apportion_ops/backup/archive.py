"""A backup file: a ZIP of a manifest, pg_dump's archive and any credentials. The ZIP adds checksums."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO, NamedTuple

from apportion.errors import BadInputError
from apportion.model import Output
from apportion_ops.backup import credential_files

CHUNK_BYTES = 1 << 20
_MANIFEST, _DUMP, _HOME = "apportion.json", "database.dump", "home/"
_FORMAT = 1


class Manifest(Output):
    """`schemas` has the number of each schema's last migration, and `credentials` the names of the home's files."""

    format: int = _FORMAT
    release: str
    taken_at: datetime
    schemas: dict[str, int]
    credentials: tuple[str, ...] = ()


class Contents(NamedTuple):
    manifest: Manifest
    dump: IO[bytes]
    credentials: dict[str, bytes]


@contextmanager
def writing(file: Path, manifest: Manifest, credentials: Mapping[str, bytes]) -> Iterator[IO[bytes]]:
    """Yield a stream for the dump. The file appears only once it is complete and on the disk."""
    file = file.resolve()
    try:
        descriptor, draft = tempfile.mkstemp(dir=file.parent, prefix=".apportion-", suffix=".unfinished")
    except OSError as error:
        raise BadInputError(f"cannot write in {file.parent} ({error.strerror})") from None
    try:
        with os.fdopen(descriptor, "wb") as stream:
            with zipfile.ZipFile(stream, "w") as archive:
                archive.writestr(_MANIFEST, manifest.model_dump_json())
                for name, content in credentials.items():
                    archive.writestr(_HOME + name, content)
                with archive.open(_DUMP, "w", force_zip64=True) as dump:
                    yield dump
            stream.flush()
            os.fsync(descriptor)
        Path(draft).replace(file)
    finally:
        Path(draft).unlink(missing_ok=True)


@contextmanager
def reading(file: Path, known: dict[str, int]) -> Iterator[Contents]:
    """Yield the contents, after checking all the checksums and that the schemas are `known`."""
    try:
        stream = file.open("rb")
    except OSError as error:
        raise BadInputError(f"cannot read {file} ({error.strerror})") from None
    with stream, tempfile.TemporaryFile() as copy:
        try:
            archive = zipfile.ZipFile(stream)
            with archive.open(_MANIFEST) as text:
                manifest = Manifest.model_validate_json(text.read(CHUNK_BYTES))
            _refuse_newer(file, manifest, known)
            credentials = {it: archive.read(_HOME + it) for it in manifest.credentials if credential_files.is_one(it)}
            with archive.open(_DUMP) as dump:
                while dump.read(CHUNK_BYTES):
                    pass
        except BadInputError:
            raise
        except Exception:  # zipfile raises a different exception for nearly each field that can be wrong.
            raise BadInputError(f"{file} is damaged, or was not made by `apportion backup`") from None
        with archive.open(_DUMP) as dump:
            shutil.copyfileobj(dump, copy)
        copy.seek(0)
        yield Contents(manifest, copy, credentials)


def _refuse_newer(file: Path, manifest: Manifest, known: dict[str, int]) -> None:
    if manifest.format > _FORMAT or any(number > known.get(schema, 0) for schema, number in manifest.schemas.items()):
        raise BadInputError(f"{file} is from a newer release ({manifest.release:.40}); upgrade Apportion")
