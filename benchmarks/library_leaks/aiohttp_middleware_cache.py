# An unbounded lru_cache of middleware chains gains an entry for each request that matches no route.
# The entry keeps the error, and through its traceback the request.
# After https://github.com/aio-libs/aiohttp/pull/9852.
# expect: leak needs=aiohttp==3.10.10 holder=_build_middlewares library=aiohttp
# fixed: aiohttp==3.10.11
import asyncio
import time

from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer


@web.middleware
async def read_body(request, handler):
    request["body"] = await request.read()  # blame
    return await handler(request)  # blame


async def predict(request):
    return web.json_response({"bytes": len(request["body"])})


async def main():
    app = web.Application(middlewares=[read_body])  # blame
    app.router.add_post("/v2/predict", predict)
    picture, end = b"x" * 150_000, time.monotonic() + 12
    async with TestServer(app, host="127.0.0.1") as server, ClientSession() as client:
        while time.monotonic() < end:
            for path in ("/v2/predict", "/v1/predict"):
                async with client.post(server.make_url(path), data=picture) as response:  # blame
                    await response.read()
            await asyncio.sleep(0.008)


asyncio.run(main())
