"""The shell commands that the manual shows, and a reader who types them.

A command is a line of an `sh` block, or a line after `$ ` in a block of any other kind. There, the lines that follow
are its output.
"""

import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

from tests.support.gateway import clean_environment
from tests.support.terminal import Terminal
from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
ADDRESS = "https://raygate.example.com"

NOT_RUN = {
    "make ": "it runs these tests or the benchmarks, or rewrites the tree",
    "python -m venv ": "the tests have their environment already",
    "pip install ": "it would change the tests' environment",
    "raygate kube ": "it needs Kubernetes, and tests/system/kubernetes runs the same command",
    "helm ": "it needs Kubernetes, and tests/system/kubernetes installs the chart",
    "tests/system/kubernetes/rig/run ": "it starts Kubernetes, to run a benchmark there",
}
"""By how a command begins."""

_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_WHOLE_COMMAND = r"[^\n]*<<'(?P<end>\w+)'\n.*?\n(?P=end)$|(?:[^\n]*\\\n)*[^\n]+"
# What one command leaves for the next: variables, functions and the current folder.
_KEEPING_STATE = """
source "$0"
trap '{ export -p; declare -f; printf "cd %q\\n" "$PWD"; } > "$0"' EXIT
set -eo pipefail
eval "$1"
"""


class Command(NamedTuple):
    line: str
    shown: str = ""

    @property
    def is_run(self):
        return not self.line.startswith(tuple(NOT_RUN))


def blocks(page):
    """Each fenced block's language and text."""
    found = _BLOCK.findall((ROOT / page).read_text())
    return [(language, re.sub(f"(?m)^{indent}", "", text)) for indent, language, text in found]


def commands(page):
    found = []
    for language, text in blocks(page):
        if language in ("sh", "bash", "shell"):
            lines = (match[0] for match in re.finditer(_WHOLE_COMMAND, text, re.MULTILINE | re.DOTALL))
            found += [Command(line) for line in lines if not line.startswith("#")]
        else:
            for part in re.split(r"(?m)^\$ ", text)[1:]:
                line = re.match(_WHOLE_COMMAND, part, re.MULTILINE | re.DOTALL)[0]
                found.append(Command(line, part.removeprefix(line).strip()))
    return found


def missing_from(output, shown):
    """The first shown line that the output lacks, in order. Spacing and numbers may differ, and `...` is any text."""
    place = 0
    for line in shown.splitlines():
        words = (re.sub(r"\d+(\\\.\d+)?", r"\\d+(\\.\\d+)?", re.escape(word)) for word in line.split())
        pattern = r"\s*".join(words).replace(re.escape("..."), ".*?")
        if not (match := re.compile(pattern).search(output, place)):
            return line
        place = match.end()
    return None


class Reader:
    """Types a page's commands in order, into one shell. Each must end well and print what the page shows."""

    def __init__(self, page, folder):
        self.page = page
        self.left = [command for command in commands(page) if command.is_run]
        self.terminal = Terminal(folder)
        self.folder, self.write = self.terminal.folder, self.terminal.write
        self.swaps = {}
        """Text of the page that stands for something of the reader's own, such as an address."""
        self._state = folder / "shell-state"
        self._state.touch()

    def use(self, gateway, token=None):
        """Be logged in to this gateway."""
        self.swaps[ADDRESS] = gateway.url
        self.terminal(f"login {gateway.url}", stdin=token or gateway.token)

    def block(self, holding):
        """The page's first block with this text in it."""
        return next(text for _, text in blocks(self.page) if holding in text)

    def settings(self, holding):
        return yaml.safe_load(self.block(holding))

    def skip_to(self, start):
        """Run the commands before the next one that begins so, and take that one off the list."""
        assert any(each.line.startswith(start) for each in self.left), f"{self.page} shows no more of {start!r}"
        while not self.left[0].line.startswith(start):
            self._type(self.left.pop(0))
        return self.left.pop(0)

    def before(self, start):
        self.left.insert(0, self.skip_to(start))

    def run(self, start, code=0, as_shown=True):
        """Go on through the next command that begins so, and return its output.

        `as_shown=False` is for output that the page takes from a larger installation.
        """
        command = self.skip_to(start)
        return self._type(command if as_shown else Command(command.line), code)

    @contextmanager
    def running(self, start):
        """As `run`, for a command that does not end by itself. Gives its process."""
        with self._start(self.skip_to(start)) as process:
            try:
                yield process
            finally:
                _end(process)

    def finish(self):
        """Run the rest, and return its output."""
        return "".join(self._type(self.left.pop(0)) for _ in range(len(self.left)))

    def _type(self, command, code=0):
        with self._start(command) as process:
            try:
                output, _ = process.communicate(timeout=3 * PATIENCE)
            finally:
                _end(process)
        said = f"$ {command.line}\n{output}"
        print(said)
        assert process.returncode == code, said
        missing = missing_from(output, self._swapped(command.shown))
        assert missing is None, f"{self.page} shows {missing!r}, but:\n{said}"
        return output

    def _start(self, command):
        line = self._swapped(command.line)
        assert not re.search(r"://(?!([^/\s]+@)?127\.0\.0\.1\b)|0\.0\.0\.0", line), (
            f"{line!r} would reach beyond this machine"
        )
        assert not re.search(r"\s/(var/lib|etc|backups)/", line), f"{line!r} would write outside the test's folder"
        return subprocess.Popen(
            ["bash", "-c", _KEEPING_STATE, self._state, line],
            cwd=self.folder,
            env=clean_environment(**self.terminal.variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _swapped(self, text):
        for old, new in self.swaps.items():
            text = text.replace(old, str(new))
        return text


def _end(shell):
    """The shell ends by itself once its command has."""
    if shell.poll() is None:
        for child in psutil.Process(shell.pid).children():
            child.terminate()
        shell.wait(PATIENCE)
