"""Gives an interpreter that is a copy of a template its own random numbers."""

import os
import sys


def renew() -> None:
    for name in "random", "numpy.random", "torch.random":
        if name in sys.modules:
            sys.modules[name].seed()
    if "_ssl" in sys.modules:  # OpenSSL notices a fork by the pid, which is the same in every copy.
        sys.modules["_ssl"].RAND_add(os.urandom(32), 32)
