"""KubeRay binds the autoscaler's role to the head's service account, so jobs must not hold that account's token."""

import pytest

from raygate.domain.errors import Invalid
from tests.backends.configs import cluster_spec, configure


@pytest.mark.parametrize(
    "token", [{"service_account": "trainer"}, {"pod_template": {"spec": {"automountServiceAccountToken": True}}}]
)
@pytest.mark.parametrize(
    ("profile", "job"),
    [({"autoscaling": True}, {}), ({}, {"max_workers": 2}), ({}, {"cluster": {"workers": [], "autoscaling": True}})],
)
def test_jobs_with_the_token_autoscale_only_if_the_operator_allows_it(token, profile, job):
    def plan(kubernetes):
        profiles = {"default": profile | {"kubernetes": kubernetes}}
        return cluster_spec(configure(backends={"kube": {"type": "kuberay"}}, profiles=profiles), **job)

    with pytest.raises(Invalid, match="add `jobs_may_change_clusters: true`"):
        plan(token)
    assert plan(token | {"jobs_may_change_clusters": True}).autoscaling
    assert plan({}).autoscaling
