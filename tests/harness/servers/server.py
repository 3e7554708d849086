"""A server process whose whole state is a directory, so that a later process can find and stop it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from ..machine import free_port, home, process_start, run, wait_until


class Service:
    """What has start() and close() runs for the length of a `with`."""

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception):
        self.close()


class Server(Service):
    """Use `with Redis() as redis:` for a private instance. It keeps its ports and data across restarts."""

    sudo = ()  # Prefix of commands that start or signal the process.
    ip = "127.0.0.1"  # Where it listens.

    def __init__(self, directory=None):
        name = type(self).__name__.lower()
        self.directory = Path(directory or tempfile.mkdtemp(prefix=f"{name}-", dir=home()))
        self.directory.mkdir(parents=True, exist_ok=True)
        self.data = self.directory / "data"
        self.log = self.directory / "log"
        self._stat = self.directory / "stat"

    def launch(self):
        """Prepares the directory and calls spawn()."""
        raise NotImplementedError

    def answers(self):
        """True once the server is ready. May raise OSError until then."""
        raise NotImplementedError

    def port_for(self, name):
        file = self.directory / "ports.json"
        ports = json.loads(file.read_text()) if file.exists() else {}
        if name not in ports:
            ports[name] = free_port()
            file.write_text(json.dumps(ports))
        return ports[name]

    def spawn(self, *argv, env=None):
        self._stat.unlink(missing_ok=True)
        self._stat.touch()
        script = 'cat /proc/$$/stat >"$0" && exec "$@"'
        with open(self.log, "w") as log:
            subprocess.run(
                [*self.sudo, "setsid", "--fork", "sh", "-c", script, self._stat, *map(str, argv)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=os.environ | (env or {}),
                check=True,
            )
        wait_until(self._stat.read_text, f"{argv[0]} to be started")

    @property
    def pid(self):
        """None unless the process that was started is still there."""
        if not self._stat.exists() or not (stat := self._stat.read_text()):
            return None
        pid = int(stat.split()[0])
        return pid if process_start(pid) == stat.rpartition(")")[2].split()[19] else None

    def _ready(self):
        if not self.pid:
            raise RuntimeError(f"{type(self).__name__} exited. End of {self.log}:\n{self.log.read_text()[-4000:]}")
        with contextlib.suppress(OSError):
            return self.answers()
        return False

    def start(self):
        """Returns self once the server is ready. Does nothing to one that is running."""
        if not self.pid:
            self.launch()
        wait_until(self._ready, f"{type(self).__name__} to answer; see {self.log}", timeout=240)
        return self

    def signal(self, number):
        if pid := self.pid:
            run(*self.sudo, "sh", "-c", f"kill -{int(number)} {pid} || test ! -d /proc/{pid}")

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        self.signal(signal.SIGKILL)
        wait_until(lambda: not self.pid, f"{type(self).__name__} to die")

    def stop(self):
        self.signal(signal.SIGTERM)
        self.thaw()
        try:
            wait_until(lambda: not self.pid, f"{type(self).__name__} to stop")
        except TimeoutError:
            self.kill()

    def wipe(self):
        """Forgets the data of a server that is not running."""
        shutil.rmtree(self.data, ignore_errors=True)

    def restart(self, kill=False, wipe=False):
        if kill:
            self.kill()
        else:
            self.stop()
        if wipe:
            self.wipe()
        self.start()

    def close(self):
        """Ends the server and removes its directory."""
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)
