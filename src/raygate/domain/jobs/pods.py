"""What a job adds to the pods of its own cluster: files, scratch folders, variables, and fewer rights."""

import base64
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, StrictInt, model_validator

from raygate.domain.environments.runtime_env import RuntimeEnv
from raygate.domain.json_values import check_json
from raygate.domain.model import Bytes, EnvName, Model, ShortText, Text

MOST_FILE_BYTES = 256 * 2**10
MOST_FILES = 200
IDS = ("runAsUser", "runAsGroup", "fsGroup")
"""The keys of a security context that set a pod's user and groups."""
_RESTRICTIONS = {
    "runAsNonRoot": True,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "privileged": False,
}
_POD_FIELD = (
    r"^(metadata\.(name|namespace|uid|(labels|annotations)\['[\w./-]+'\])|spec\.(nodeName|serviceAccountName)"
    r"|status\.(hostIP|podIP)s?|(limits|requests)\.(cpu|memory|ephemeral-storage))$"
)
_SYSTEM_FOLDERS = ("/proc", "/sys", "/run/secrets", "/var/run/secrets")


def is_within(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` or lies below it."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def lowers_rights(key: str, value: object) -> bool:
    """Return whether an entry of a Kubernetes security context is known to give a pod no privilege."""
    if key in IDS:
        return type(value) is int and 0 < value < 2**31
    if key == "capabilities":
        dropped = value.get("drop", []) if isinstance(value, dict) and value.keys() <= {"drop"} else None
        return isinstance(dropped, list) and all(isinstance(name, str) for name in dropped)
    if key in ("seccompProfile", "appArmorProfile"):
        return value == {"type": "RuntimeDefault"}
    return key in _RESTRICTIONS and _RESTRICTIONS[key] is value


def _relative(path: str) -> str:
    parts = path.split("/")
    if path.startswith("..") or not all(
        re.fullmatch(r"[\w@+=,. -]+", p, re.ASCII) and p not in (".", "..") for p in parts
    ):
        raise ValueError("write a path with letters, digits and _ . - between single slashes, and without ..")
    return path


def _mount_path(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("write it from the root, like /home/ray/code")
    path = "/" + _relative(path[1:].removesuffix("/"))
    if any(is_within(path, folder) or is_within(folder, path) for folder in _SYSTEM_FOLDERS):
        raise ValueError(f"{path} belongs to the system; choose another path")
    return path


def _base64(text: str) -> str:
    try:
        return base64.b64encode(base64.b64decode("".join(text.split()), validate=True)).decode()
    except ValueError:
        raise ValueError("it is not base64") from None


def _free_name(name: str) -> str:
    if name.startswith(("RAY_", "KUBERAY_")):
        raise ValueError("Ray reads the variables that start with RAY_ or KUBERAY_; choose another name")
    return name


RelativePath = Annotated[ShortText, AfterValidator(_relative)]


class Mount(Model):
    """A mount in a job's pods: some files, one of the profile's volumes, or else an empty folder to write in."""

    path: Annotated[ShortText, AfterValidator(_mount_path)]
    """The absolute path at which the mount appears in each pod."""
    files: dict[RelativePath, Text] = {}
    """The text of each file, by name. The files are read-only."""
    binary_files: dict[RelativePath, Annotated[str, AfterValidator(_base64)]] = {}
    """The content of each binary file in base64, by name."""
    volume: dict[str, Any] | None = None
    """A volume, written as in a pod's spec but without a name. The profile must mount that volume too."""
    sub_path: RelativePath | None = None
    """The one file or folder of `files` or `volume` to put at `path`."""
    read_only: bool = False
    """Whether a volume is mounted read-only."""
    in_memory: bool = False
    """Whether an empty folder is kept in the node's memory."""
    size: Bytes | None = None
    """The most that an empty folder may contain."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        check_json(self.volume)
        names = [*self.files, *self.binary_files]
        if len(names) > MOST_FILES:
            raise ValueError(f"it has more than {MOST_FILES} files; send them as the job's working_dir")
        if sum([bool(names), self.volume is not None, bool(self.in_memory or self.size)]) > 1:
            raise ValueError("give files, or a volume, or in_memory and size")
        if len(set(names)) < len(names):
            raise ValueError("a name is in both files and binary_files")
        if names and self.sub_path and not any(is_within(name, self.sub_path) for name in names):
            raise ValueError(f"none of its files is {self.sub_path}")
        return self

    def contents(self) -> dict[str, bytes]:
        """Return the content of each file that the mount provides, by its absolute path."""
        binary = {name: base64.b64decode(encoded) for name, encoded in self.binary_files.items()}
        every, top = {name: text.encode() for name, text in self.files.items()} | binary, f"/{self.sub_path or ''}"
        shown = {f"/{name}": content for name, content in every.items() if is_within(f"/{name}", top)}
        return {self.path + name.removeprefix(top.rstrip("/")): content for name, content in shown.items()}


class Pod(Model):
    """What a job adds to the pods of its head and of every worker. A job that sets it gets a cluster to itself."""

    mounts: list[Mount] = Field([], max_length=32)
    """The files, volumes and empty folders to mount in every pod."""
    field_env: dict[Annotated[EnvName, AfterValidator(_free_name)], Annotated[ShortText, Field(pattern=_POD_FIELD)]] = (
        Field({}, max_length=100)
    )
    """Environment variables that take their values from each pod's own fields, such as status.podIP or limits.cpu."""
    security_context: dict[ShortText, StrictBool | StrictInt | dict[Literal["type", "drop"], Any]] = {}
    """A security context as in Kubernetes. It may only lower the pod's rights."""
    service_account: ShortText | None = None
    """The service account that the job needs. The profile must name the same one."""

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        for key, value in self.security_context.items():
            if not lowers_rights(key, value):
                raise ValueError(f"security_context.{key} would raise the pod's rights, which only a profile can")
        contents = [content for mount in self.mounts for content in (mount.files | mount.binary_files).values()]
        if len(contents) > MOST_FILES or sum(len(content.encode()) for content in contents) > MOST_FILE_BYTES:
            raise ValueError(f"its mounts may hold {MOST_FILES} files and 256Ki; send more as the job's working_dir")
        if len({mount.path for mount in self.mounts}) < len(self.mounts):
            raise ValueError("two mounts have the same path")
        files = [path for mount in self.mounts for path in mount.contents()]
        places = sorted(f"{path}/" for path in files + [mount.path for mount in self.mounts if not mount.contents()])
        for place, following in pairwise(places):
            if following.startswith(place) and place[:-1] in files:
                raise ValueError(f"{place[:-1]} is a file, and also another file or a folder")
        return self


def relocated(text: str, moved: dict[str, str]) -> str:
    """Return a command, a variable's value or a script, with the folders in `moved` replaced by their new places."""
    if not moved:
        return text
    paths = "|".join(map(re.escape, sorted(moved, key=len, reverse=True)))
    return re.sub(rf"(?<![\w./~}})-])({paths})(?![\w.-])", lambda found: moved[found[1]], text)


def relocated_env(env: RuntimeEnv, moved: dict[str, str]) -> RuntimeEnv:
    """Return a runtime_env whose variables, and whose packages on the node's own disk, point to the new places."""

    def package(uri: str) -> str:
        scheme, mark, path = uri.partition("://")
        return scheme + mark + relocated(path, moved) if scheme in ("file", "local") else uri

    changes: dict[str, Callable[[Any], Any]] = {
        "env_vars": lambda variables: {name: relocated(value, moved) for name, value in variables.items()},
        "working_dir": package,
        "py_modules": lambda uris: list(map(package, uris)),
    }
    return env | {key: change(env[key]) for key, change in changes.items() if key in env}
