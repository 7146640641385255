"""Formats Kubernetes' events of one cluster as lines."""

from typing import Any

_RANDOM_PART = 9


def event_lines(events: list[dict[str, Any]], cluster: str) -> list[str]:
    """Format the events of a cluster and of its pods, deleted ones included, as lines, oldest first."""
    lines = []
    for event in events:
        # KubeRay cuts the start of a name that would be too long for a pod.
        if cluster[-_RANDOM_PART:] in (about := event["involvedObject"].get("name", "")):
            at = event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]
            message = " ".join(event.get("message", "").split())
            lines.append(f"{at} {about} {event.get('type')} {event.get('reason')}: {message}")
    return sorted(lines)
