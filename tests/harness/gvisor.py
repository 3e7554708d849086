"""Installs gVisor's runsc for the tests, and gives it to a Docker engine."""

import functools
from pathlib import Path

from .images import SUITE
from .machine import SUDO, cached, install, locked, run, say
from .servers.docker import Docker

INSTALLED = Path("/usr/local/bin/runsc")
RUNTIMES = {
    "runsc": {"path": str(INSTALLED), "runtimeArgs": ["--network=host"]},
    "runsc-offline": {"path": str(INSTALLED), "runtimeArgs": ["--network=none"]},
}


def _unpack(directory):
    install("mmdebstrap", "debian-archive-keyring")
    say(f"Unpacking runsc from Debian {SUITE}")
    root = directory / "root"
    run(*SUDO, "mmdebstrap", "--quiet", "--variant=extract", "--include=runsc", SUITE, root)
    run("cp", root / "usr/bin/runsc", directory)
    run(*SUDO, "rm", "-rf", "--one-file-system", root)


@functools.cache
def runsc():
    """The path of a runsc that workers find. Debian 12's own is too old, and Debian 13's is one static program.

    One that is in /usr/local/bin already, where gVisor's own instructions put it, is left as it is.
    """
    with locked("runsc"):
        if not INSTALLED.exists():
            run(*SUDO, "install", "-m", "755", cached("runsc", SUITE, _unpack) / "runsc", INSTALLED)
    return INSTALLED


class RunscDocker(Docker):
    """An engine with the runtimes `runsc`, which uses the container's network, and `runsc-offline`, which has none.

    On recent kernels, this release mistakes any network namespace for the machine's, so its own stack cannot be used.
    """

    def configuration(self):
        return {"runtimes": RUNTIMES}
