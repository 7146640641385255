"""What the scheduler sees of the store."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from raygate.domain.clusters import ClusterSpec, Outage
from raygate.domain.config import Config
from raygate.domain.errors import Invalid
from raygate.domain.placement import PLACEMENT_FIELDS, Placement, place
from raygate.domain.specs import JobSpec
from raygate.scheduler.quota import never_fits
from raygate.scheduler.snapshot import Lane, Running, Snapshot, Waiting
from raygate.store import attempts, jobs, outages, waiting
from raygate.store.database import Tx

log = logging.getLogger(__name__)

ADMISSIONS_PER_PASS = 50


def lane_key(project: str, owner: str, user: str, placement: Placement, spec: JobSpec) -> str:
    needs = spec.model_dump(mode="json", include=PLACEMENT_FIELDS, exclude_defaults=True)
    kind = [project, owner, user, placement.queue, placement.priority, needs]
    return hashlib.sha256(json.dumps(kind, sort_keys=True).encode()).hexdigest()[:24]


def make_lane(key: str, user: str, placement: Placement, front: Sequence[Waiting]) -> Lane:
    charges = {flavor: option.charge for flavor, option in placement.options.items()}
    return Lane(key=key, queue=placement.queue, user=user, priority=placement.priority, charges=charges, jobs=front)


def avoiding(config: Config, placement: Placement, down: Mapping[str, Outage]) -> tuple[Placement | None, str]:
    """The placement without the flavors that have an outage, or None if no other would do; and those outages."""
    struck = {
        flavor: down[site] for flavor, option in placement.options.items() if (site := option.cluster.site) in down
    }
    if not struck:
        return placement, ""
    left = {flavor: option for flavor, option in placement.options.items() if flavor not in struck}
    usable = left and not never_fits(config.queues, placement.queue, {name: left[name].charge for name in left})
    return replace(placement, options=left) if usable else None, "; ".join(dict.fromkeys(map(str, struck.values())))


def running(tx: Tx) -> list[Running]:
    rows = attempts.live(tx, "job", "queue", "user", "priority", "flavor", "charge", "admitted_at", "ending")
    return [
        Running(
            job=job,
            queue=queue,
            user=user,
            priority=priority,
            flavor=flavor,
            charge=charge,
            admitted_at=admitted_at,
            leaving=ending is not None,
        )
        for job, queue, user, priority, flavor, charge, admitted_at, ending in rows
    ]


class _Front(Sequence[Waiting]):
    """A lane's first jobs. In most lanes a pass gets no further than one, so the others are read only on demand."""

    def __init__(self, first: Waiting, read_others: Callable[[], list[tuple[int, float]]]) -> None:
        self._first = first
        self._read_others = read_others

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: Any) -> Any:
        return self._first if index == 0 else self._all[index]

    @cached_property
    def _all(self) -> list[Waiting]:
        return [self._first, *(Waiting(*job) for job in self._read_others())]


@dataclass(frozen=True)
class _Placed:
    project: str
    user: str
    placement: Placement


class SnapshotReader:
    """Reads snapshots under one configuration, placing each lane once."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._lanes: dict[str, _Placed | str] = {}
        self._outages: dict[str, str] = {}

    def read(self, tx: Tx, now: float) -> Snapshot:
        """The snapshot can be used for as long as `tx` is open."""
        holding, firsts = running(tx), waiting.firsts(tx, now)
        self._lanes = {key: self._lanes.get(key) or self._place(tx, seq) for key, (seq, _) in firsts.items()}
        lanes, down, self._outages = [], outages.every(tx), {}
        for key, placed in self._lanes.items():
            if isinstance(placed, str):
                continue
            placement, why = avoiding(self.config, placed.placement, down) if down else (placed.placement, "")
            if why:
                self._outages[key] = why
            if placement:
                first = Waiting(*firsts[key])
                front = _Front(first, partial(waiting.behind, tx, key, first.job, now, ADMISSIONS_PER_PASS - 1))
                lanes.append(make_lane(key, placed.user, placement, front))
        placed_lanes = [placed for placed in self._lanes.values() if isinstance(placed, _Placed)]
        users = {(placed.placement.queue, placed.project, placed.user) for placed in placed_lanes}
        turns = {(queue, user): attempts.last_turn(tx, queue, project, user) for queue, project, user in users}
        return Snapshot(
            queues=self.config.queues,
            cohorts=self.config.cohorts,
            modes=waiting.modes(tx),
            lanes=lanes,
            running=holding,
            last_turns={turn: at for turn, at in turns.items() if at is not None},
        )

    def placement(self, lane: str) -> Placement:
        placed = self._lanes[lane]
        assert isinstance(placed, _Placed)
        return placed.placement

    def clusters(self) -> Iterator[ClusterSpec]:
        placements = (placed.placement for placed in self._lanes.values() if isinstance(placed, _Placed))
        return (option.cluster for placement in placements for option in placement.options.values())

    def explain(self, reasons: dict[str, str]) -> dict[str, str]:
        """The scheduler's reasons by lane, with those of the lanes and flavors that were kept from it."""
        stranded = {key: placed for key, placed in self._lanes.items() if isinstance(placed, str) and placed}
        struck = {key: f"{why}; {reasons[key]}" if key in reasons else why for key, why in self._outages.items()}
        return reasons | stranded | struck

    def _place(self, tx: Tx, seq: int) -> _Placed | str:
        """A lane that has nowhere to run gets the reason, and its jobs go on waiting."""
        try:
            if (job := jobs.get(tx, seq)) is None:
                return ""
            # It keeps the priority that it was accepted with, whatever has become of its class.
            spec = job.spec.model_copy(update={"priority": job.priority})
            return _Placed(job.project, job.user, place(self.config, spec, job.project, job.owner))
        except Invalid as refusal:
            return f"it cannot start until the configuration changes back: {refusal}"
        except (ValueError, LookupError):
            log.error("the record of job number %d cannot be read, so the jobs of its kind wait", seq)
            return "this version of the gateway cannot read the first job of its kind; upgrade it, or stop that job"
