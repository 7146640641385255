"""The settings that say which Kubernetes cluster to use."""

from pathlib import Path

from raygate.domain.model import Model, ShortText


class KubernetesAccess(Model):
    kubeconfig: Path | None = None
    """Without one, the gateway uses the service account of its own pod."""
    context: ShortText | None = None
