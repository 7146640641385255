"""The settings that say which Kubernetes cluster to use."""

from pathlib import Path

from raygate.domain.model import Model, ShortText


class KubernetesAccess(Model):
    kubeconfig: Path | None = None
    """By default the service account of the gateway's pod, or outside one $KUBECONFIG or else ~/.kube/config."""
    context: ShortText | None = None
    """By default the kubeconfig's current one."""
