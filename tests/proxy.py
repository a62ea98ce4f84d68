"""An HTTP proxy on loopback that delays requests, counts them, and brings about faults."""

import asyncio
import re
import socket
import struct
import threading
from contextlib import suppress

_PIECE = 2**20


class Proxy:
    """`rule(method, path)` may give "reset", "cut", or a status and an error's code."""

    def __init__(self, port, delay=0.0):
        self.rule, self.delay = lambda method, path: None, delay
        self.requests, self.bytes_down = [], 0
        self._port, self._loop = port, asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, limit=_PIECE, backlog=1024)
        )
        self.endpoint = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)

    async def _serve(self, reader, writer):
        far_reader, far = await asyncio.open_connection("127.0.0.1", self._port, limit=_PIECE)
        cut = []
        answering = asyncio.create_task(self._answer(far_reader, writer, cut))
        with suppress(OSError, EOFError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                method, path, _ = head.decode().split(" ", 2)
                head, expects = re.subn(rb"(?i)\r\nexpect: *100-continue", b"", head)
                writer.write(b"HTTP/1.1 100 Continue\r\n\r\n" * expects)
                body = await _body(head, reader)
                self.requests.append((method, path))
                fault = self.rule(method, path)
                await asyncio.sleep(self.delay)
                if fault == "reset":
                    linger = struct.pack("ii", 1, 0)
                    writer.get_extra_info("socket").setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, linger
                    )
                    break
                if isinstance(fault, tuple):
                    text = (
                        b""
                        if method == "HEAD"
                        else b"<Error><Code>%s</Code></Error>" % fault[1].encode()
                    )
                    writer.write(
                        b"HTTP/1.1 %d No\r\nContent-Length: %d\r\n\r\n%s"
                        % (fault[0], len(text), text)
                    )
                    continue
                cut[:] = [True] * (fault == "cut")
                far.write(head)
                far.write(body)
        answering.cancel()
        far.close()
        writer.transport.abort()

    async def _answer(self, reader, writer, cut):
        with suppress(OSError):
            while data := await reader.read(_PIECE):
                self.bytes_down += len(data)
                writer.write(data[:-3] if cut else data)
                await writer.drain()
                if cut:
                    break
        writer.close()


async def _body(head, reader):
    if not re.search(rb"(?i)\ntransfer-encoding: *chunked", head):
        length = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
        return await reader.readexactly(int(length[1])) if length else b""
    parts, size = [], 1
    while size:
        line = await reader.readline()
        size = int(line, 16)
        parts += line, await reader.readexactly(size + 2)
    return b"".join(parts)
