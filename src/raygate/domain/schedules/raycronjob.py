"""Reads KubeRay's RayCronJob as a schedule's settings and a RayJob."""

import re
from typing import Any

from raygate.domain.errors import Invalid
from raygate.domain.rayjob.fields import Fields, UnusedFields, without_empty


def is_cron_job(document: object) -> bool:
    return isinstance(document, dict) and str(document.get("kind")).lower() == "raycronjob"


def split(manifest: dict[str, Any], source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a RayCronJob into the schedule's name and settings, as far as they are given, and a RayJob manifest."""
    root = Fields(manifest, "", UnusedFields(source))
    fields = root.child("spec")
    settings = without_empty(
        name=Fields(root.rest.get("metadata"), "metadata", root.unused).text("name"),
        cron=_same_days(fields.text("schedule")),
        timezone=fields.text("timeZone"),
        paused=fields.flag("suspend"),
    )
    template = fields.child("jobTemplate").rest
    fields.close()
    if refused := root.unused.refused:
        lines = (f"\n  {', '.join(places)}: {why}" for why, places in refused.items())
        raise Invalid(f"{source} has fields that Raygate cannot honour; remove or correct them:{''.join(lines)}")
    if not template:
        raise Invalid(f"{source}: a RayCronJob holds its RayJob's spec in spec.jobTemplate")
    return settings, root.rest | {"kind": "RayJob", "spec": template}


def _same_days(line: str) -> str:
    """Rewrite a cron line so that Raygate runs it on the same days as KubeRay's parser, robfig/cron, would.

    To that parser, a day field with a step counts as restricted even if it starts with *, and the week ends on
    Saturday.
    """
    if len(fields := line.split()) != 5:
        return line
    minute, hour, days, month, weekdays = fields
    weekdays = re.sub(r"(^|,)(\w+)/", r"\1\2-6/", weekdays)
    days, weekdays = ("*" if re.search(r"(^|,)[*?](/0*1)?(,|$)", field) else field for field in (days, weekdays))
    if "*" not in (days, weekdays):
        days, weekdays = re.sub(r"[*?]", "1-31", days), re.sub(r"[*?]", "0-6", weekdays)
    return f"{minute} {hour} {days} {month} {weekdays}"
