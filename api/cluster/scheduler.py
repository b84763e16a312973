"""Reaching a Dask scheduler, or saying why not."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from typing import Any

import distributed
from distributed.comm import parse_address, parse_host_port
from distributed.comm.registry import get_backend

from autotune.manifests.errors import AutotuneError, UsageError, quote

CONNECT_SECONDS = 10.0


def client(address: str) -> distributed.Client:
    try:
        scheme, location = parse_address(address)
        encrypted = getattr(get_backend(scheme).get_connector(), "encrypted", False)
        host, port = parse_host_port(location)
        if not host or not 0 < port < 1 << 16:
            raise ValueError
    except ValueError:
        raise UsageError(f"{quote(address)} is not a scheduler's address, such as tcp://host:8786") from None
    try:
        security = distributed.Security().get_connection_args("client")
    except OSError as error:
        raise UsageError(f"Dask's distributed.comm.tls settings cannot be loaded: {error}") from None
    if security["ssl_context"] is None if encrypted else security["require_encryption"]:
        raise UsageError("TLS needs both a tls:// address and Dask's distributed.comm.tls settings")
    # It would log a traceback for a lost scheduler, which the caller reports in a line.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    with contextlib.suppress(Exception):  # Another kind of server can answer with anything at all.
        # A client would wait for ever on a port that is open but silent, as the dashboard's is.
        if asyncio.run(asyncio.wait_for(_role(address, security), CONNECT_SECONDS)) == "Scheduler":
            return distributed.Client(address, set_as_default=False)
    raise AutotuneError(
        f"no Dask scheduler answers at {address}; give the address that it prints after 'Scheduler at'"
    )


async def _role(address: str, security: dict[str, Any]) -> str:
    async with distributed.rpc(address, connection_args=security) as server:
        return (await server.identity())["type"]
