"""A TCP proxy on loopback that limits the bandwidth between a party and a test's NATS server."""

import asyncio
import contextlib
import math
from dataclasses import dataclass, field

_READ_BYTES = 2**14


@dataclass
class Link:
    """One direction of the proxy. Its rate and delay may be changed while it runs."""

    bytes_per_second: float = math.inf
    delay_seconds: float = 0
    byte_count: int = 0  # forwarded so far, over all connections

    async def forward_stream(self, reader, writer):
        loop, queue = asyncio.get_running_loop(), asyncio.Queue()

        async def deliver_data():
            while True:
                deliver_at, data = await queue.get()
                await asyncio.sleep(deliver_at - loop.time())
                if not data:
                    return writer.close()
                writer.write(data)

        delivery_task, idle_at = asyncio.create_task(deliver_data()), loop.time()
        with contextlib.suppress(OSError):
            while data := await reader.read(_READ_BYTES if self.bytes_per_second < math.inf else 2**16):
                self.byte_count += len(data)
                queue.put_nowait((loop.time() + self.delay_seconds, data))
                # A late wakeup is made up for, so that a busy event loop does not lower the rate.
                idle_at = max(idle_at, loop.time() - 0.1) + len(data) / self.bytes_per_second
                await asyncio.sleep(idle_at - loop.time())
        queue.put_nowait((0, b""))
        await delivery_task


@dataclass
class ThrottlingProxy:
    """`uplink` is the direction from the party to the server. Each connection gets the full rate."""

    uplink: Link = field(default_factory=Link)
    downlink: Link = field(default_factory=Link)
    connection_count: int = 0

    @contextlib.asynccontextmanager
    async def serve(self, address):
        """Yield the `NatsAddress` through which a party reaches the first server of `address`."""
        host, port = address.servers[0].rsplit(":", 1)

        async def handle_connection(client_reader, client_writer):
            self.connection_count += 1
            try:
                server_reader, server_writer = await asyncio.open_connection(host, port)
            except OSError:
                client_writer.close()
                return
            await asyncio.gather(
                self.uplink.forward_stream(client_reader, server_writer),
                self.downlink.forward_stream(server_reader, client_writer),
            )

        server = await asyncio.start_server(handle_connection, "127.0.0.1", 0)
        try:
            yield address.model_copy(update={"servers": (f"127.0.0.1:{server.sockets[0].getsockname()[1]}",)})
        finally:
            server.close()
            server.abort_clients()
