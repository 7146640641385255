"""The routes whose work grows with what a project has stored, or with what it sends as a stream.

A route that waits, for a cluster or for news, does not belong here: it would hold its project's turn meanwhile.
"""

from raygate.api.ray import jobs as ray_jobs
from raygate.api.v1 import access, capacity, configuration, files, groups, jobs, packages, storage, users
from raygate.features.apps import api as apps
from raygate.features.apps import ray_serve
from raygate.features.inspecting import api as inspecting
from raygate.features.notices import api as channels
from raygate.features.programs import api as programs
from raygate.features.schedules import api as schedules
from raygate.features.usage import api as usage

ROUTES = (
    access.list_audit,
    access.list_secrets,
    access.list_tokens,
    apps.list_apps,
    capacity.list_clusters,
    capacity.list_queues,
    channels.list_channels,
    channels.list_deliveries,
    configuration.get_config,
    configuration.list_config_versions,
    files.list_files,
    groups.list_members,
    groups.submit_array,
    inspecting.get_diff,
    jobs.forecast_job,
    jobs.list_jobs,
    jobs.list_outputs,
    jobs.rerun_job,
    packages.search_packages,
    programs.list_programs,
    programs.list_versions,
    ray_jobs.list_jobs,
    ray_serve.get_applications,
    schedules.list_schedules,
    schedules.list_ticks,
    schedules.run_schedule,
    storage.list_storage,
    usage.list_budgets,
    usage.list_storage_use,
    usage.report_usage,
    users.list_projects,
    users.list_users,
)
