"""How the threads of torch's OpenMP runtime wait for work.

By default they spin between operators. Beside another busy process, a spinning thread then takes the core
from the thread that it is waiting for, and generation becomes many times slower. So we make them sleep.
"""

import logging
import os
import sys

log = logging.getLogger(__name__)

# The standard variable, GNU's and Intel's. A user who has set one of them has chosen how threads wait.
WAIT_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")


def set_wait_policy() -> None:
    """Make idle threads sleep, here and in child processes, unless the user has chosen otherwise.

    The runtime reads its variables once, as torch is imported, and loading a tokenizer imports torch. So
    every entry point calls this first. Later calls do nothing.
    """
    if any(os.environ.get(name) for name in WAIT_VARIABLES):
        return
    os.environ["OMP_WAIT_POLICY"] = "passive"
    if sys.modules.get("torch") is not None:
        log.warning(
            "PyTorch is already imported, so its OpenMP threads will spin, and a model on the CPU will be "
            "very slow beside other busy processes. Set OMP_WAIT_POLICY=passive before importing it."
        )
