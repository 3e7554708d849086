"""Usage: conda_install.py PREFIX CACHE SPEC... Installs from conda-forge with no conda on the machine."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def main(prefix, cache, *specs):
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, cache_dir=Path(cache), show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down.
