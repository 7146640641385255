"""Caches the placements of submitted jobs, since most ask for the same as a recent one."""

from raygate.domain.capacity.placement import Placement, place
from raygate.domain.capacity.planning import Submitter
from raygate.domain.config import Config
from raygate.domain.jobs.specs import PLACEMENT_FIELDS, JobSpec

_MOST_KEPT = 256
_LONGEST_KEY = 2000
_ASKED = PLACEMENT_FIELDS | {"queue", "priority"}


class Placements:
    """A cache of recent placements, which is emptied when the configuration changes. It is thread-safe."""

    def __init__(self) -> None:
        self._kept: tuple[Config | None, dict[str, Placement]] = (None, {})

    def of(self, config: Config, spec: JobSpec, project: str, owner: str, submitter: Submitter) -> Placement:
        """Return what `place` would return for this job, from the cache if it is there."""
        kept_for, kept = self._kept
        if kept_for is not config or len(kept) >= _MOST_KEPT:
            _, kept = self._kept = config, {}
        asked = spec.model_dump_json(include=_ASKED, exclude_unset=True)
        key = f"{project} {owner} {submitter} {asked}"
        placement = kept.get(key) or place(config, spec, project, owner, submitter)
        if len(key) <= _LONGEST_KEY:
            kept[key] = placement
        return placement
