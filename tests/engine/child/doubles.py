"""Stand-ins for the tokenizer that is sent to a child. They import little, so that the child starts at once,
and unpickling one is a test's chance to run code there."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

from engine import replay
from engine.errors import PromptTooLong, RequestRejected
from engine.protocol import Report


class Bytes:
    def encode(self, text, add_special_tokens=False):
        return [100 + byte for byte in text.encode()]

    def decode(self, ids):
        return bytes((token - 100) % 256 for token in ids).decode(errors="replace")


class Spy(Bytes):
    """Writes down the child's facts, and obeys the files that a test puts in the folder."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __setstate__(self, state):
        folder = Path(state["folder"])
        facts = {"pid": os.getpid(), "devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
        facts["main"] = getattr(sys.modules["__main__"], "__file__", None)
        if (folder / "worker").exists():
            facts["worker"] = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"]).pid
        with (folder / "starts").open("a") as starts:
            print(json.dumps(facts), file=starts)
        if (folder / "talk").exists():
            logging.getLogger("engine.test").info("100% of two\nlines")
            logging.getLogger("engine.test").debug("below the level")
            warnings.warn("deprecated", stacklevel=1)
            os.write(2, b"native \xff\n\r 10%\r100%")
            logging.getLogger("engine.test").error("start%send", "😀" * 1_000_000)
        if (folder / "flood").exists():
            for number in range(3000):
                logging.getLogger("engine.test").warning("%d %s", number, "x" * 2000)
        if (folder / "hang").exists():
            time.sleep(120)
        if (folder / "crash").exists():
            os._exit(7)
        if (folder / "raise").exists():
            raise ValueError("no such kernel")
        self._rig(replay.ReplayEngine, folder)

    def _rig(self, engine, folder):
        report, generate, close = engine.report, engine.generate, engine.close

        class LocalRejection(RequestRejected):  # cannot be pickled
            pass

        def rigged_generate(self, request):
            if request.adapter == "raises":
                raise OverflowError("too big")
            stream = generate(self, request)
            if request.adapter == "rejected":
                stream.fail(LocalRejection("not that"))
            if request.adapter == "too long":
                stream.fail(PromptTooLong(8, 9))
            if request.adapter == "shortens":
                self.description = replace(self.description, context_length=500)
                stream.fail(PromptTooLong(500, 600))
            return stream

        async def rigged_close(self):
            if (folder / "hang-in-close").exists():
                signal.raise_signal(signal.SIGSTOP)
            await close(self)
            (folder / "closed").touch()

        engine.generate, engine.close = rigged_generate, rigged_close
        engine.report = lambda self: (
            Report(False) if (folder / f"dead-{os.getpid()}").exists() else report(self)
        )
