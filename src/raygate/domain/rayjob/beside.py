"""The other objects in a manifest's file."""

from collections.abc import Iterable
from typing import Any

from raygate.domain.rayjob.fields import Fields, Findings


class Beside:
    """Finds them by kind and name, and remarks on those that nothing has asked for."""

    def __init__(self, objects: Iterable[dict[str, Any]], findings: Findings) -> None:
        self._findings = findings
        self._objects = {(str(each.get("kind")), self._name_of(each)): each for each in objects}
        self._used: set[tuple[str, str]] = set()

    def config_map(self, name: str) -> tuple[dict[str, str], dict[str, str]] | None:
        """Return its data and its binary data, or None if the file lacks it."""
        self._used.add(("ConfigMap", name))
        found = self._find("ConfigMap", name)
        return (found.texts("data"), found.texts("binaryData")) if found else None

    def secret_keys(self, name: str) -> list[str] | None:
        found = self._find("Secret", name)
        return [*found.child("data").rest, *found.child("stringData").rest] if found else None

    def close(self) -> None:
        for kind, name in self._objects:
            if (kind, name) not in self._used:
                why = "Raygate makes no such object"
                why = "values come from `raygate secret set`, not from a file" if kind == "Secret" else why
                self._findings.ignored.setdefault(why, []).append(f"the file's {kind} {name}".strip())

    def _name_of(self, manifest: dict[str, Any]) -> str:
        return Fields(manifest, str(manifest.get("kind")), self._findings).child("metadata").text("name")

    def _find(self, kind: str, name: str) -> Fields | None:
        found = self._objects.get((kind, name))
        return None if found is None else Fields(found, f"{kind} {name}", self._findings)
