"""A real PostgreSQL server of the tests' own, on loopback, which they may stop and start."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from support import free_port, tied, wait_until

PASSWORD = "hunter2-not-for-print"


class Postgres:
    @staticmethod
    def programs():
        """The folder that holds pg_ctl. Debian keeps it off the PATH."""
        found = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
        return found and Path(found).resolve().parent

    def __enter__(self):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="postgres-")), free_port()
        self.user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        options = ("--username=tester", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8")
        self._call("initdb", "data", "--no-sync", "--no-locale", *options)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        address = ["-h", "127.0.0.1", "-p", str(self.port)]
        server = tied([self.programs() / "postgres", "-D", "data", "-k", "", *address], "QUIT")
        with (log := self.folder / "log").open("a") as file:
            self.process = subprocess.Popen(server, user=self.user, cwd=self.folder, stdout=file, stderr=file)
        ask = [self.programs() / "pg_isready", "--quiet", *address]
        wait_until(lambda: self.process.poll() is not None or subprocess.run(ask).returncode == 0)
        assert self.process.poll() is None, log.read_text()

    def stop(self):
        """As in a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def url(self, database):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"log_{secrets.token_hex(4)}"
        self._call("psql", self.url("postgres"), "--no-psqlrc", f"--command=CREATE DATABASE {name}")
        return self.url(name)

    def _call(self, program, *arguments):
        command = [self.programs() / program, *arguments]
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)
