"""Running pg_dump, pg_restore and psql."""

import asyncio
import os
import tempfile
from asyncio.subprocess import DEVNULL, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO
from urllib.parse import unquote, urlsplit

from apportion.errors import ApportionError, BadInputError
from apportion_ops.servers import programs

_STDERR_LINES_IN_ERROR = 6


class PgTools:
    """The tools for a server of this major `version`. The password goes in the environment, which `ps` hides."""

    def __init__(self, url: str, version: int) -> None:
        parts, self._version = urlsplit(url), version
        options = [it for it in parts.query.split("&") if it and not it.startswith("password=")]
        if any(it.startswith("sslpassword=") for it in options):
            raise BadInputError("Postgres's programs would show the URL's sslpassword in `ps`; use a key without one")
        given = [it.removeprefix("password=") for it in parts.query.split("&") if it.startswith("password=")]
        password, user = parts.password or "".join(given[-1:]), f"{parts.username}@" if parts.username else ""
        self._environment = os.environ | ({"PGPASSWORD": unquote(password)} if password else {})
        address = f"postgresql://{user}{parts.netloc.rpartition('@')[2]}{parts.path}?{'&'.join(options)}"
        self.connect_options = "--no-password", f"--dbname={address}"

    @asynccontextmanager
    async def running(
        self, name: str, *arguments: str, stdin: int | IO[bytes] = DEVNULL, stdout: int = DEVNULL
    ) -> AsyncIterator[Process]:
        """Run a tool. On exit, close its input and require success. If the block raises, kill it."""
        program = programs.postgres_client(name, self._version)
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            process = await asyncio.create_subprocess_exec(
                program, *arguments, stdin=stdin, stdout=stdout, stderr=errors, env=self._environment
            )
            try:
                yield process
                if process.stdin:
                    process.stdin.close()
                await process.wait()
            finally:
                if process.returncode is None:
                    process.kill()
                await process.communicate()
            if process.returncode:
                errors.seek(0)
                last_lines = errors.read().splitlines()[-_STDERR_LINES_IN_ERROR:]
                raise ApportionError("\n".join([f"{name} failed", *last_lines]))
