"""Gives an interpreter that is a copy of another its own random numbers."""

import os
import sys


def renew(everything: bool = True) -> None:
    """A session's copy keeps the generators that its code may have seeded, but must not share its keys."""
    for name in "random", "numpy.random", "torch.random":
        if everything and name in sys.modules:
            sys.modules[name].seed()
    if "_ssl" in sys.modules:  # OpenSSL notices a fork by the pid, which is the same in every copy.
        sys.modules["_ssl"].RAND_add(os.urandom(32), 32)
