"""How long a short request waits for its first token on Granite, beside requests that are large.

python -m benchmarks.fairness [FLAGS OF moeray serve]
"""

import asyncio
import sys
import time
from contextlib import suppress
from itertools import islice

from moeray import AsyncClient
from moeray.settings import DEFAULT_MODEL
from router_service.bench.workloads import prose_tokens
from tests.support.served import serving

TRIES = 5


async def first_token(server, client, question):
    """The steps that ended before it came, with the one that was under way, and the seconds."""

    def steps():
        return sum(n for key, n in server.metrics().items() if key[0] == "moeray_steps_total")

    before, start = steps(), time.perf_counter()
    await client.generate(
        [{"role": "user", "content": question}], max_tokens=1, cache_salt=question
    )
    seconds = time.perf_counter() - start
    return steps() - before, seconds


async def beside(server, name, prompt, **options):
    async def read():
        async for _ in client.stream(prompt, ignore_eos=True, **options):
            pass

    async with AsyncClient(server.address) as client:
        large, waits = asyncio.create_task(read()), []
        for number in range(TRIES):
            await asyncio.sleep(1.3)
            waits.append(await first_token(server, client, f"{name}: what is {number} + 2?"))
        assert not large.done()
        large.cancel()
        with suppress(asyncio.CancelledError):
            await large
    print(
        f"{name}:", ", ".join(f"{steps:.0f} steps in {seconds:.2f} s" for steps, seconds in waits)
    )


def main(*flags):
    prose = prose_tokens(DEFAULT_MODEL)
    with serving(DEFAULT_MODEL, *flags) as server:
        asyncio.run(beside(server, "8,192 tokens", list(islice(prose, 8192))))
        asyncio.run(beside(server, "n=256", list(islice(prose, 32)), n=256, temperature=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
