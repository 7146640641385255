"""These tests need a disposable Kubernetes cluster with KubeRay and Kueue, such as the one that rig/run starts."""

import os

collect_ignore_glob = [] if os.environ.get("RAYGATE_TEST_KUBECONFIG") else ["test_*.py"]
