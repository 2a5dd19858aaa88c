import asyncio
import os
import signal
import sys


async def main():
    signalled = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, signalled.set)
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", "raise SystemExit(5)")
    naps = [asyncio.sleep(float(sys.argv[1]) * n / 100, n) for n in range(100)]
    print(sum(await asyncio.gather(*naps)), await child.wait(), await asyncio.to_thread(abs, -2))
    os.kill(os.getpid(), signal.SIGUSR1)
    await signalled.wait()


asyncio.run(main())
print("done")
