"""Kubernetes' events of one cluster, as lines."""

from typing import Any

_RANDOM_PART = 9


def event_lines(events: list[dict[str, Any]], cluster: str) -> list[str]:
    """Of the cluster and its pods, also those that have gone, oldest first."""
    lines = []
    for event in events:
        # KubeRay cuts the start of a name that would be too long for a pod.
        if cluster[-_RANDOM_PART:] in (about := event["involvedObject"].get("name", "")):
            at = event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]
            message = " ".join(event.get("message", "").split())
            lines.append(f"{at} {about} {event.get('type')} {event.get('reason')}: {message}")
    return sorted(lines)
