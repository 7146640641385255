"""Making and removing the objects of a plan. What setup did not make, it neither changes nor removes."""

from collections.abc import AsyncIterator

from raygate.backends.kuberay.kueue import Kueue
from raygate.backends.kuberay.plan import MADE_BY_SETUP, Plan
from raygate.backends.kubernetes.api import NAMESPACE, POD, RAY_CLUSTER, SECRET, SERVICE, Api, Kind, Object, labels
from raygate.domain.errors import Conflict

# Deleting a namespace deletes these with it.
_CONTENTS = (
    POD,
    SECRET,
    SERVICE,
    Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims"),
    Kind("v1", "ConfigMap", "configmaps"),
    Kind("v1", "ServiceAccount", "serviceaccounts"),
    Kind("apps/v1", "Deployment", "deployments"),
    Kind("apps/v1", "StatefulSet", "statefulsets"),
    Kind("batch/v1", "CronJob", "cronjobs"),
    Kind("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings"),
)
_IN_EVERY_NAMESPACE = {("ConfigMap", "kube-root-ca.crt"), ("ServiceAccount", "default")}
_NOT_OURS = "left alone, as setup did not make it"


async def set_up(api: Api, plan: Plan, kueue: Kueue | None) -> AsyncIterator[str]:
    """One line for each object."""
    for kind, wanted in plan.objects(kueue):
        found = await _find(api, kind, wanted)
        if found and not _made_by_setup(found):
            yield _line(wanted, _NOT_OURS)
            continue
        if found and "deletionTimestamp" in found["metadata"]:
            raise Conflict(_line(wanted, "it is being deleted; try again once it has gone"))
        applied = await api.apply(kind, wanted)
        yield _line(wanted, "created" if not found else "unchanged" if _same(found, applied) else "updated")


async def tear_down(api: Api, plan: Plan, kueue: Kueue | None) -> AsyncIterator[str]:
    for namespace in plan.namespaces:
        if clusters := await api.items(RAY_CLUSTER, namespace):
            name = clusters[0]["metadata"]["name"]
            raise Conflict(f"the RayCluster {namespace}/{name} still exists; remove the clusters first")
    for kind, wanted in reversed(plan.objects(kueue)):
        if not (found := await _find(api, kind, wanted)):
            continue
        if not _made_by_setup(found):
            yield _line(wanted, _NOT_OURS)
        elif kind == NAMESPACE and (stranger := await _stranger_in(api, found["metadata"]["name"], kueue)):
            yield _line(wanted, f"kept, as it holds the {stranger}")
        else:
            await api.delete(kind, found)
            yield _line(wanted, "deleted")


async def _stranger_in(api: Api, namespace: str, kueue: Kueue | None) -> str | None:
    for kind in (*_CONTENTS, *([kueue.kind("LocalQueue")] if kueue else [])):
        for item in await api.items(kind, namespace):
            name = item["metadata"]["name"]
            if not _made_by_setup(item) and (kind.name, name) not in _IN_EVERY_NAMESPACE:
                return f"{kind.name} {name}"
    return None


async def _find(api: Api, kind: Kind, wanted: Object) -> Object | None:
    return await api.get(kind, wanted["metadata"].get("namespace"), wanted["metadata"]["name"])


def _made_by_setup(item: Object) -> bool:
    return MADE_BY_SETUP.items() <= labels(item).items()


def _same(before: Object, after: Object) -> bool:
    """Not by resourceVersion, which Kueue's status updates also move."""
    same_fields = all(before.get(key) == after.get(key) for key in ("spec", "value"))
    return same_fields and before["metadata"].get("annotations") == after["metadata"].get("annotations")


def _line(item: Object, outcome: str) -> str:
    return f"{describe(item)}: {outcome}"


def describe(item: Object) -> str:
    place = "/".join(filter(None, (item["metadata"].get("namespace"), item["metadata"]["name"])))
    return f"{item['kind']} {place}"
