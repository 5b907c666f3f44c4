"""One child process, from its start to its end. Waiting for either blocks."""

from __future__ import annotations

import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from engine.child.channel import frame, read_frame
from engine.config import EngineConfig
from engine.errors import StartupError

# With -c there is no main module for TensorRT-LLM's MPI workers to import again.
_PROGRAM = "import sys; sys.path[:] = sys.argv[3:]; from engine.child.host import main; main()"


class Process:
    def __init__(self, config: EngineConfig, pickled_tokenizer: bytes | None) -> None:
        """Without a tokenizer, the child loads an encoder."""
        self._config = config
        self._pickled_tokenizer = pickled_tokenizer
        environment = _environment(config.devices)
        self.socket, theirs = socket.socketpair()
        # Nothing is written to the lifeline. The child dies when it closes, as it does when we die.
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        try:
            self._popen = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(watched), *map(str, sys.path)],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), watched),
                start_new_session=True,  # out of reach of signals meant for the server's process group
            )
        except OSError as error:
            self.socket.close()
            self._lifeline.close()
            raise StartupError(f"Cannot start a process for the engine: {error.strerror}.") from error
        finally:
            theirs.close()
            os.close(watched)

    def wait_until_ready(self) -> Any:
        """The engine's description. Otherwise ends the process and raises `StartupError`."""
        timeout = self._config.startup_timeout
        try:
            self.socket.settimeout(timeout)
            log_level = logging.getLogger("engine").getEffectiveLevel()
            self.socket.sendall(frame((self._config, self._pickled_tokenizer, log_level)))
            answer = read_frame(self.socket)
        except TimeoutError:
            self.stop(grace=0)
            message = f"The engine did not start within {timeout:g} seconds. Raise --engine-startup-timeout."
            raise StartupError(message) from None
        except OSError:
            self.stop(grace=1)
            raise StartupError(f"The engine's process {self.fate()} while it was starting.") from None
        except BaseException:
            self.stop(grace=0)
            raise
        if isinstance(answer, StartupError):
            self.stop(grace=1)
            raise answer
        return answer

    def fate(self) -> str | None:
        """How the process ended, or None while it runs."""
        code = self._popen.poll()
        if code is None:
            return None
        if code == -signal.SIGKILL:
            return "was killed (often for lack of memory)"
        return f"ended with signal {-code}" if code < 0 else f"exited with status {code}"

    def kill(self) -> None:
        """Kill the child and its workers, which hold the GPU's memory. Does not block."""
        if not self._lifeline.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._lifeline.close()

    def stop(self, grace: float) -> None:
        """Hang up, which asks the child to close its engine; after `grace` seconds, kill what is left."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(grace)
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # a process inside a hung driver cannot be reaped
            self._popen.wait(5)
        self.socket.close()


def _environment(devices: tuple[int, ...] | None) -> dict[str, str]:
    """`devices` counts among the GPUs that this process may see."""
    environment = dict(os.environ)
    if devices is not None:
        names = [str(index) for index in devices]
        if (allowed := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
            visible = allowed.replace(",", " ").split()
            if not all(0 <= index < len(visible) for index in devices):
                raise StartupError(
                    f"devices {list(devices)} is out of range: it counts from 0 among the "
                    f"{len(visible)} GPUs in CUDA_VISIBLE_DEVICES."
                )
            names = [visible[index] for index in devices]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return environment
