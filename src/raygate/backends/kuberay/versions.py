"""The releases of KubeRay and Kueue that work, and which ones a cluster has."""

import re
from dataclasses import dataclass

from packaging.version import Version

from raygate.backends.kubernetes.api import Api
from raygate.backends.kubernetes.objects import DEPLOYMENT


@dataclass(frozen=True)
class Operator:
    name: str
    image: str
    """How the path of its image ends, in any registry."""
    oldest: str
    newest: str

    def problem(self, version: str) -> str | None:
        if _minor(version) >= _minor(self.oldest):
            return None
        return f"{self.name} {version} is too old; Raygate needs {self.oldest} or later"

    def warning(self, version: str) -> str | None:
        if _minor(version) <= _minor(self.newest):
            return None
        return f"{self.name} {version} is newer than {self.newest}, the latest that Raygate was checked against"


KUBERAY = Operator("KubeRay", "kuberay/operator", oldest="1.4", newest="1.8")
KUEUE = Operator("Kueue", "kueue", oldest="0.17", newest="0.17")


async def installed_version(api: Api, operator: Operator) -> str | None:
    """From the tag of its Deployment's image, since neither operator publishes its version. Raises Refused."""
    for deployment in await api.items(DEPLOYMENT, "*"):
        for container in deployment["spec"]["template"]["spec"]["containers"]:
            if tag := re.search(rf"(?:^|/){operator.image}:v?(\d+\.\d+\.\d+)", container["image"]):
                return tag[1]
    return None


def _minor(version: str) -> tuple[int, ...]:
    return Version(version).release[:2]
