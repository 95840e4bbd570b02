"""Make the server's random draws reproducible in every Python process that a test starts.

The server draws roles and job seeds from `secrets`, and has no option to seed them. Python imports
this module at start-up when its directory is on PYTHONPATH. Each draw is then seeded by the file at
MEFA_TEST_SEED_FILE, which holds the running test's name and grows by one byte for each draw.
"""

import os
import random
import secrets
import sys


def create_generator():
    """Return a generator for one draw, or the system's if the caller is not the server."""
    path = os.environ.get("MEFA_TEST_SEED_FILE", "")
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if not (caller.startswith("mefa_server.") and os.path.exists(path)):
        return random.SystemRandom()
    with open(path, "ab+", buffering=0) as file:
        file.write(b".")
        size = file.tell()  # differs between concurrent draws, as appending is atomic
        file.seek(0)
        return random.Random(file.read(size))


class SeededSystemRandom:
    def __getattr__(self, name):
        return getattr(create_generator(), name)


secrets.SystemRandom = SeededSystemRandom
secrets.token_bytes = lambda size=None: create_generator().randbytes(32 if size is None else size)
secrets.randbits = lambda size: create_generator().getrandbits(size)
