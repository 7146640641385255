"""The settings that say which Kubernetes cluster to use."""

from pathlib import Path

from raygate.domain.model import Model, ShortText


class KubernetesAccess(Model):
    kubeconfig: Path | None = None
    """The kubeconfig file. By default the pod's service account is used, or else $KUBECONFIG or ~/.kube/config."""
    context: ShortText | None = None
    """The kubeconfig's context; by default its current one."""
