"""An MCP server on the official library. As a script, it serves stdio."""

import asyncio
import os
import time
from collections import Counter
from pathlib import Path

from mcp.server.fastmcp import Context, FastMCP, Image

DOT = b"P6 1 1 255 \xff\x00\x00"


def make_server():
    server, meeting = FastMCP("test", log_level="CRITICAL"), asyncio.Barrier(2)
    calls = Counter()

    @server.tool()
    def add(a: int, b: int, context: Context) -> str:
        """Add two numbers."""
        request = context.request_context.request
        key = request.headers["x-vault"] if request else os.environ["VAULT"]
        return f"sum {a + b} for a key of {len(key)}"

    @server.tool()
    async def meet() -> str:
        await meeting.wait()
        return "met"

    @server.tool()
    def count(context: Context) -> int:
        calls[context.session] += 1
        return calls[context.session]

    @server.tool()
    def draw():
        return ["a dot", Image(data=DOT, format="ppm")]

    @server.tool()
    def die():
        os._exit(1)

    @server.tool()
    def hang():
        time.sleep(600)

    return server


if __name__ == "__main__":
    with Path(os.environ["PIDS"]).open("a") as file:
        print(os.getpid(), file=file)
    make_server().run()
    time.sleep(float(os.environ.get("LINGER", 0)))
