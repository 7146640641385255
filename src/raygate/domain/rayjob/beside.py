"""Looks up the Kubernetes objects that are in the same file as a manifest."""

from collections.abc import Iterable
from typing import Any

from raygate.domain.rayjob.fields import Fields, UnusedFields


class Beside:
    """The other objects in a manifest's file, by kind and name. It tracks which of them were used."""

    def __init__(self, objects: Iterable[dict[str, Any]], unused: UnusedFields) -> None:
        self._unused = unused
        self._objects = {(str(each.get("kind")), self._name_of(each)): each for each in objects}
        self._used: set[tuple[str, str]] = set()

    def config_map(self, name: str) -> tuple[dict[str, str], dict[str, str]] | None:
        """Return the data and the binary data of a ConfigMap in the file, or None if the file lacks it."""
        self._used.add(("ConfigMap", name))
        found = self._find("ConfigMap", name)
        return (found.texts("data"), found.texts("binaryData")) if found else None

    def secret_keys(self, name: str) -> list[str] | None:
        """Return the keys of a Secret in the file, or None if the file lacks it."""
        found = self._find("Secret", name)
        return [*found.child("data").rest, *found.child("stringData").rest] if found else None

    def close(self) -> None:
        """Record each object that was not used as ignored."""
        for kind, name in self._objects:
            if (kind, name) not in self._used:
                why = "Raygate makes no such object"
                why = "values come from `raygate secret set`, not from a file" if kind == "Secret" else why
                self._unused.ignored.setdefault(why, []).append(f"the file's {kind} {name}".strip())

    def _name_of(self, manifest: dict[str, Any]) -> str:
        return Fields(manifest, str(manifest.get("kind")), self._unused).child("metadata").text("name")

    def _find(self, kind: str, name: str) -> Fields | None:
        found = self._objects.get((kind, name))
        return None if found is None else Fields(found, f"{kind} {name}", self._unused)
