"""How the threads of torch's OpenMP runtime wait for work."""

import os


def set_wait_policy() -> None:
    """Make idle threads sleep, unless the user has chosen a policy. Call it before torch is imported.

    By default they spin. Beside one busy process, they then take the core from the thread that they wait for.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
