"""The back ends, which provide Ray clusters. Importing this package registers the built-in types."""

from raygate.backends.attached.config import AttachedConfig
from raygate.backends.kuberay.config import KubeRayConfig
from raygate.backends.local.config import LocalConfig
from raygate.domain.capacity.backend_config import register_backends

register_backends(LocalConfig, KubeRayConfig, AttachedConfig)
