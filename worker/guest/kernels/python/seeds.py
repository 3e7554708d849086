"""Gives an interpreter that is a copy of another its own random numbers."""

import os
import sys


def renew(everything: bool = True) -> None:
    """Reseeds OpenSSL, and with `everything` the other generators too. A copy of a session keeps those, since its code
    may have seeded them, but must not generate the same keys as the original."""
    for name in "random", "numpy.random", "torch.random":
        if everything and name in sys.modules:
            sys.modules[name].seed()
    if "_ssl" in sys.modules:  # OpenSSL notices a fork by the pid, which is the same in every copy.
        sys.modules["_ssl"].RAND_add(os.urandom(32), 32)
