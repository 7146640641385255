"""The stand-in's clusters and the jobs on them.

A job's command is a script: statements with `;` between them. These mean what they do in a shell:

    echo WORDS    printenv NAME    cat FILE    seq N    sleep SECONDS    exit CODE    true

and these are the stand-in's own:

    lines N [PER_SECOND]    print "line 1" to "line N"
    bytes N                 print N bytes, in lines of 64
    hex DIGITS              print these exact bytes
    hold                    wait until the test releases the job
    linger SECONDS          from here on, take this long to end when stopped
    flaky N                 exit with 1 in the first N attempts
    init                    become a driver, as with ray.init()
    unwritten               kill the log writer
    setup SECONDS|fail      as the first statement: stay PENDING so long, or fail as an install does
"""

import asyncio
import functools
import io
import re
import secrets
import shlex
import time
import zipfile
from collections import defaultdict

from raygate.rayclient.cancel import CANCEL_SUFFIX, GUARD_EXIT_CODE, guarded
from raygate.rayclient.driver_log import START_WRITER
from raygate.rayclient.log_writer import ENDED
from raygate.rayclient.package_list import LIST_PACKAGES
from tests.support.stand_in_logs import LogFiles

_BLOCK = (b"x" * 63 + b"\n") * 1024


class Exit(Exception):
    pass


class Cluster:
    def __init__(self, world, name, token, ready_at):
        self.world = world
        self.name = name
        self.token = token
        self.is_attached = token is None
        self.ready_at = ready_at
        self.deleting = False
        self.version = "2.61.0"
        self.jobs = {}
        self.new_head()

    def new_head(self):
        for job in self.jobs.values():
            job.end("LOST")
        self.session = f"session_{secrets.token_hex(6)}"
        self.node = secrets.token_hex(28)
        self.jobs, self.packages, self.logs, self.begun = {}, {}, {}, set()
        self.nodes, self.worker_files, self.drivers = {self.node: "10.0.0.1"}, defaultdict(dict), {}


class Job:
    def __init__(self, cluster, body):
        self.cluster = cluster
        self.id = body["submission_id"]
        runtime_env = body.get("runtime_env") or {}
        self.env = runtime_env.get("env_vars", {})
        self.name = self.env.get("RAYGATE_JOB_ID", self.id)
        self.attempt = int(self.env.get("RAYGATE_ATTEMPT", 1))
        self.record = {
            "type": "SUBMISSION",
            "job_id": None,
            "submission_id": self.id,
            "driver_info": None,
            "status": "PENDING",
            "entrypoint": body["entrypoint"],
            "message": "Job has not started yet.",
            "error_type": None,
            "start_time": int(time.time() * 1000),
            "end_time": None,
            "metadata": body.get("metadata") or {},
            "runtime_env": runtime_env,
            "driver_agent_http_address": None,
            "driver_node_id": None,
            "driver_exit_code": None,
        }
        self.log = cluster.logs.setdefault(f"job-driver-{self.id}.log", LogFiles())
        self.log.append(b"2000-01-01 00:00:00,000\tINFO job_manager.py:1 -- Runtime env is setting up.\n")
        self.released = asyncio.Event()
        self._started = self._stop_asked = False
        self._linger = self._printed = 0
        self._task = asyncio.create_task(self._cancel_other() if self.id.endswith(CANCEL_SUFFIX) else self._run())

    @property
    def ended(self):
        return self.record["end_time"] is not None

    def stop(self):
        """As on Ray, a pending job stays pending, and is stopped only once its command has begun."""
        if self.record["status"] == "RUNNING" and not self._stop_asked:
            asyncio.get_running_loop().call_later(self._linger, self.end, "STOPPED")
        self._stop_asked = True

    def end(self, status, code=None, error_type=None, message=""):
        if self.ended:
            return
        self._task.cancel()
        self.log.end_writer(ENDED)
        self.record |= {"status": status, "driver_exit_code": code, "error_type": error_type, "message": message}
        self.record["end_time"] = int(time.time() * 1000)
        if self._started:
            self._note("end", status=status, code=code, printed=self._printed)

    def _note(self, event, **details):
        ids = {"cluster": self.cluster.name, "submission_id": self.id, "job": self.name, "attempt": self.attempt}
        self.cluster.world.note(event, **ids, **details)

    def _print(self, data):
        self._printed += len(data)
        self.log.append(data)

    async def _cancel_other(self):
        await asyncio.sleep(0.05)
        if other := self.cluster.jobs.get(self.id.removesuffix(CANCEL_SUFFIX)):
            other.end("FAILED", error_type="JOB_SUPERVISOR_ACTOR_DIED", message="Job supervisor actor died")
        self.end("SUCCEEDED", 0)

    async def _run(self):
        self._note("submit")
        entrypoint = self.record["entrypoint"]
        command = entrypoint.removeprefix(START_WRITER).removeprefix(LIST_PACKAGES)
        statements = re.sub(r"^export \w+=\w+; ", "", command.removeprefix(guarded("")))
        script = [words for part in statements.split(";") if (words := _words(part))]
        setup = script.pop(0)[1] if script and script[0][0] == "setup" else 0
        package = self.record["runtime_env"].get("working_dir", "").removeprefix("gcs://")
        if setup == "fail" or (package and package not in self.cluster.packages):
            self.end("FAILED", error_type="RUNTIME_ENV_SETUP_FAILURE", message="runtime_env setup failed")
            return
        self._package = self.cluster.packages.get(package)
        await asyncio.sleep(float(setup))
        self.record |= {"status": "RUNNING", "message": "Job is currently running."}
        self.record["driver_node_id"] = self.cluster.node
        self.log.append(f"Running entrypoint for job {self.id}: {entrypoint}\n".encode())
        if entrypoint.startswith(START_WRITER) and self.id not in self.cluster.begun:
            self.log.start_writer()
        try:
            cancelled = f"job-driver-{self.id}{CANCEL_SUFFIX}.log" in self.cluster.logs
            if command.startswith(guarded("")) and (cancelled or self.id in self.cluster.begun):
                raise Exit(GUARD_EXIT_CODE)
            self.cluster.begun.add(self.id)
            self._started = True
            self._note("start")
            if self._stop_asked:
                self.end("STOPPED")
                return
            for word, *arguments in script:
                await self._statement(word, arguments)
            raise Exit(0)
        except Exit as ending:
            [code] = ending.args
        except (ValueError, KeyError, IndexError) as error:
            self._print(f"the stand-in cannot run this: {error!r}\n".encode())
            code = 127
        if code:
            self.end("FAILED", code, "JOB_ENTRYPOINT_COMMAND_ERROR", f"Job entrypoint command failed with code {code}")
        else:
            self.end("SUCCEEDED", 0, message="Job finished successfully.")

    async def _statement(self, word, arguments):
        match word, *arguments:
            case "echo", *words:
                self._print(f"{' '.join(words)}\n".encode())
            case "printenv", name:
                self._print(f"{self.env[name]}\n".encode())
            case "cat", path:
                self._print(zipfile.ZipFile(io.BytesIO(self._package)).read(path))
            case "seq", count:
                self._print(b"".join(b"%d\n" % number for number in range(1, int(count) + 1)))
            case "sleep", seconds:
                await asyncio.sleep(float(seconds))
            case "exit", code:
                raise Exit(int(code))
            case ("true",):
                pass
            case "lines", count:
                self._print(numbered_lines(int(count)))
            case "lines", count, rate:
                for number in range(1, int(count) + 1):
                    self._print(b"line %d\n" % number)
                    await asyncio.sleep(1 / float(rate))
            case "bytes", count:
                # The one block over and over, so that a gigabyte takes no memory.
                for start in range(0, int(count), len(_BLOCK)):
                    self._print(_BLOCK[: int(count) - start])
            case "hex", digits:
                self._print(bytes.fromhex(digits))
            case ("hold",):
                if not self.cluster.world.released & {self.name, None}:
                    await self.released.wait()
            case ("init",):
                driver = self.cluster.drivers[self.name] = next(self.cluster.world.drivers).to_bytes(4, "little").hex()
                self.record |= {
                    "job_id": driver,
                    "driver_info": {"id": driver, "node_ip_address": "10.0.0.1", "pid": "99"},
                }
            case ("unwritten",):
                self.log.end_writer()
            case "linger", seconds:
                self._linger = float(seconds)
            case "flaky", count:
                if self.attempt <= int(count):
                    raise Exit(1)
            case _:
                raise ValueError(word)


@functools.lru_cache(64)
def numbered_lines(count):
    return b"".join(b"line %d\n" % number for number in range(1, count + 1))


def _words(statement):
    try:
        return shlex.split(statement)
    except ValueError:
        return statement.split()
