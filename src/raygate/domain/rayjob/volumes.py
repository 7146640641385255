"""Converts the pods' volumes to mounts."""

from dataclasses import dataclass, field
from typing import Any

from raygate.domain.jobs.pods import is_within
from raygate.domain.rayjob.beside import Beside
from raygate.domain.rayjob.fields import Fields, without_empty


@dataclass
class Mounts:
    """Collects the mounts of all containers, which every node of the job then has."""

    beside: Beside
    by_path: dict[str, dict[str, Any]] = field(default_factory=dict)

    def read(self, pod: Fields, container: Fields) -> None:
        """Collect one container's volume mounts, and record the volumes that it does not mount as ignored."""
        volumes = {volume.text("name"): volume for volume in pod.children("volumes")}
        unused = dict(volumes)
        for mount in container.children("volumeMounts"):
            name, path, sub_path = mount.text("name"), mount.text("mountPath").rstrip("/"), mount.text("subPath")
            read_only = mount.flag("readOnly") or None
            mount.close()
            if name not in volumes:
                mount.refuse("name", f"the pod has no volume {name!r}; add it under volumes, or remove the mount")
                continue
            unused.pop(name, None)
            volume = Fields(volumes[name].rest, volumes[name].place, pod.unused)
            self._add(mount, without_empty(path=path or "/", **self._content(volume, sub_path, read_only)))
        for volume in unused.values():
            volume.ignore(", ".join(map(str, volume.rest)), "no container mounts it")

    def _add(self, mount: Fields, new: dict[str, Any]) -> None:
        known = self.by_path.setdefault(new["path"], new)
        if known | {"size": None} != new | {"size": None}:
            mount.refuse("mountPath", "all nodes have the same at one path; mount the same there, or use another path")
        elif known != new:
            known.pop("size", None)
            mount.unused.ignored["the groups differ in it"] = [f"the sizeLimit of {new['path']}"]

    def _content(self, volume: Fields, sub_path: str, read_only: object) -> dict[str, Any]:
        """Convert a volume to the keys of a mount: an empty folder, a ConfigMap's files, or a volume of the profile."""
        if "emptyDir" in volume.rest or not volume.rest:
            scratch = volume.child("emptyDir")
            medium, size = scratch.text("medium"), scratch.take("sizeLimit")
            if medium not in ("", "Memory"):
                scratch.refuse("medium", "give Memory, or remove it")
            scratch.close()
            volume.close()
            return {"in_memory": bool(medium) or None, "size": size}
        whole, source = dict(volume.rest), volume.child("configMap")
        if (found := self.beside.config_map(source.text("name"))) is None:
            return {"volume": whole, "sub_path": sub_path, "read_only": read_only}
        volume.close()
        text, binary = found
        places = _places(source, [*text, *binary])
        wanted = {place: key for place, key in places.items() if is_within(place, sub_path) or not sub_path}
        if sub_path and not wanted:
            source.refuse("", f"it has no file {sub_path!r} for the mount's subPath; there is {', '.join(places)}")
        return {
            "files": {place: text[key] for place, key in wanted.items() if key in text},
            "binary_files": {place: binary[key] for place, key in wanted.items() if key in binary},
            "sub_path": sub_path,
        }


def _places(source: Fields, keys: list[str]) -> dict[str, str]:
    """Return the ConfigMap's key for each file of the volume."""
    optional, items = source.flag("optional"), source.children("items")
    source.take("defaultMode")  # Every file can be read and run.
    source.close()
    places = {} if items else {key: key for key in keys}
    for item in items:
        key, place = item.text("key"), item.text("path").removeprefix("./")
        item.take("mode")
        item.close()
        if key in keys:
            places[place] = key
        elif not optional:
            item.refuse("key", f"the ConfigMap has no key {key!r}; there is {', '.join(keys) or 'none'}")
    return places
