"""Converts the containers' `env` and `envFrom`."""

import re
from dataclasses import dataclass, field
from typing import Literal

from raygate.domain.rayjob.beside import Beside
from raygate.domain.rayjob.fields import Fields

Kind = Literal["value", "secret", "field"]
_Container = dict[str, tuple[Kind, str]]

_REFERENCE = re.compile(r"\$\$|\$\(([^()]*)\)")
_LONGEST_VALUE = 100_000
_NO_CONFIG_MAP = "the file has no ConfigMap {!r}; add it after a line `---`, or write the values out under env"


@dataclass
class Variables:
    """Collects the variables of all containers, which every node of the job then has."""

    beside: Beside
    _found: _Container = field(default_factory=dict)

    def of_kind(self, kind: Kind) -> dict[str, str]:
        """Return the collected variables that come from a plain value, a secret or a pod's field, as `kind` says."""
        return {name: content for name, (its_kind, content) in self._found.items() if its_kind == kind}

    def read(self, container: Fields) -> None:
        """Collect one container's variables, and refuse any that has another value in an earlier container."""
        own: _Container = {}
        for source in container.children("envFrom"):
            own |= self._all_from(source)
            source.close()
        for variable in container.children("env"):
            name = variable.text("name")
            if found := self._one(name, variable, own):
                own[name] = found
            variable.close()
        for name, found in own.items():
            if self._found.setdefault(name, found) != found:
                container.refuse(f"env {name}", "a variable has one value on all nodes; give it the same in each group")

    def _one(self, name: str, variable: Fields, earlier: _Container) -> tuple[Kind, str] | None:
        """Return the kind and the content of one entry of `env`, or None if it sets nothing."""
        value, origin = variable.text("value"), variable.child("valueFrom")
        if not origin.rest:
            return "value", _expanded(value, variable, earlier)
        reference = origin.child(kind := next(iter(origin.rest)))
        origin.close()
        found: tuple[Kind, str] | None = None
        match kind:
            case "secretKeyRef":
                reference.take("name"), reference.take("key")
                if reference.flag("optional"):
                    origin.ignore(kind, f"it is optional; to have it, give --secret {name}")
                else:
                    found = "secret", ""
            case "configMapKeyRef":
                found = self._from_config_map(reference)
            case "fieldRef" | "resourceFieldRef":
                found = _from_pod(name, reference)
            case _:
                origin.refuse(kind, "Raygate has nothing like it; write the value out")
                return None
        reference.close()
        return found

    def _from_config_map(self, reference: Fields) -> tuple[Kind, str] | None:
        name, key, optional = reference.text("name"), reference.text("key"), reference.flag("optional")
        if (found := self.beside.config_map(name)) is None:
            report = reference.ignore if optional else reference.refuse
            report("name", _NO_CONFIG_MAP.format(name))
        elif key in found[0]:
            return "value", found[0][key]
        elif not optional:
            reference.refuse("key", f"the ConfigMap {name!r} has no key {key!r}")
        return None

    def _all_from(self, source: Fields) -> _Container:
        """Return the variables that one entry of `envFrom` sets."""
        prefix, config_map, secret = source.text("prefix"), source.child("configMapRef"), source.child("secretRef")
        reference = config_map if config_map.rest else secret
        name, optional = reference.text("name"), reference.flag("optional")
        reference.close()
        report = reference.ignore if optional else reference.refuse
        if reference is config_map:
            if found := self.beside.config_map(name):
                return {prefix + key: ("value", value) for key, value in found[0].items()}
            report("name", _NO_CONFIG_MAP.format(name))
        elif (keys := self.beside.secret_keys(name)) is not None:
            return {f"{prefix}{key}": ("secret", "") for key in keys}
        else:
            advice = "remove it, and for each variable run `raygate secret set NAME` and give --secret NAME"
            report("name", f"the file does not say which variables the Secret {name!r} has; {advice}")
        return {}


def _from_pod(name: str, reference: Fields) -> tuple[Kind, str] | None:
    path = reference.text("fieldPath") or reference.text("resource")
    reference.take("apiVersion"), reference.take("containerName")
    if reference.text("divisor") not in ("", "0", "1"):
        reference.refuse("divisor", "remove it, and divide in the code; the value is in CPUs or bytes")
    if name.startswith(("RAY_", "KUBERAY_")):
        reference.ignore("", "Raygate and KubeRay set Ray's own variables")
        return None
    return "field", path


def _expanded(value: str, variable: Fields, earlier: _Container) -> str:
    """Expand $(NAME) in a value as Kubernetes does. A pod's field becomes ${NAME}, which Ray expands on the node."""

    def replacement(reference: re.Match[str]) -> str:
        if reference[0] == "$$":
            return "$"
        kind, content = earlier.get(reference[1], ("value", reference[0]))
        if kind == "secret":
            variable.refuse("value", "a secret cannot be part of another variable; join them in the entrypoint or code")
        return f"${{{reference[1]}}}" if kind == "field" else content

    size = len(value) + sum(len(earlier[name][1]) for name in _REFERENCE.findall(value) if name in earlier)
    if size > _LONGEST_VALUE:
        variable.refuse("value", f"it expands past {_LONGEST_VALUE} characters; put large values in a file")
        return ""
    return _REFERENCE.sub(replacement, value)
