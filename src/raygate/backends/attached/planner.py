"""Planning a job on an attached cluster, whose nodes are given."""

from raygate.domain.capacity.placement import find_project
from raygate.domain.capacity.planning import ClusterRequest, Planner
from raygate.domain.errors import Invalid


class AttachedPlanner(Planner):
    def __init__(self, request: ClusterRequest, ray_cluster: str | None) -> None:
        super().__init__(request)
        self._ray_cluster = ray_cluster

    def cluster_names(self) -> list[str]:
        return [name for name in (self.request.backend_name, self._ray_cluster) if name]

    def check_request(self) -> None:
        super().check_request()
        request, config = self.request, self.request.config
        if request.chooses_nodes:
            raise Invalid("the cluster is attached, so a job cannot choose its nodes")
        if request.profile.scope == "user":
            raise Invalid(f"the cluster is attached, and profile {request.profile_name} gives each user their own")
        queues = find_project(config, request.owner).queues
        used = {config.flavors[flavor].backend for queue in queues for flavor in config.queues[queue].quota}
        if request.backend_name not in used:
            raise Invalid(
                f"the cluster is attached and project {request.owner} does not use it, so its code stays off it"
            )
