"""Servers' URLs, and dialling them."""

import asyncio

import pytest

from qim_servers._net.channel import Channel
from qim_servers._net.dialing import Endpoint, dial
from qim_store import ConfigError, Unavailable


@pytest.mark.parametrize(
    "url", ["qim://:word@localhost", "ws://ann@localhost", "qim://localhost:0"]
)
def test_no_part_of_a_url_is_silently_dropped(url):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        Endpoint.parse(url)


@pytest.mark.parametrize("answer", [b"", b"not HTTP\r\n\r\n"], ids=["nothing", "junk"])
async def test_a_websocket_handshake_that_is_cut_off_fails_at_once(answer):
    async def hang_up(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as listener:
        endpoint = Endpoint("ws", "127.0.0.1", listener.sockets[0].getsockname()[1], "/ws")
        with pytest.raises(Unavailable, match="WebSocket handshake failed"):
            await dial(endpoint, Channel(), timeout_s=5)
