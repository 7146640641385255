"""The Python in which a local cluster runs: a nearly empty virtual environment that sees the gateway's packages.

For each list of `pip` or `uv` requirements, Ray copies the whole virtual environment that it runs in. The gateway's
own may hold gigabytes. This one is copied in an instant, and keeps a job's `pip install` out of the gateway's.
"""

import os
import site
import sys
import sysconfig
import venv
from pathlib import Path


def make_python_env(folder: Path) -> Path:
    """Create a virtual environment that sees the gateway's packages, and return its interpreter."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    known = {*site.getsitepackages(), site.getusersitepackages()}
    inherited = [path for path in sys.path if path in known]
    (own / "gateway.pth").write_text("".join(f"import site; site.addsitedir({path!a})\n" for path in inherited))
    _adopt_scripts(python)
    return python


def _adopt_scripts(python: Path) -> None:
    """Copy the gateway's console scripts to run on `python`, so that `torchrun` and the like see a job's packages."""
    scripts = Path(sysconfig.get_path("scripts"))
    shebang = f"#!{scripts}/python".encode()
    for script in scripts.iterdir():
        if script.is_symlink() or not script.is_file() or not os.access(script, os.R_OK):
            continue
        with script.open("rb") as file:
            if file.readline(1024).startswith(shebang):
                adopted = python.with_name(script.name)
                adopted.write_bytes(f"#!{python}\n".encode() + file.read())
                adopted.chmod(0o755)
