"""Prometheus gauges by project (budgets, stored bytes and pending notices), and of this replica."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from raygate.domain.access.callers import Caller
from raygate.domain.states import Role
from raygate.features.notices.store import deliveries
from raygate.features.schedules import store as schedules
from raygate.features.usage import budgets
from raygate.services.gateway import Gateway
from raygate.services.storage import limit as storage_limit


@dataclass
class _Gauges:
    families: list[Metric]

    def add(self, name: str, meaning: str, labels: list[str], samples: Iterable[tuple[list[str], float]]) -> None:
        family = GaugeMetricFamily(f"raygate_{name}", meaning, labels=labels)
        for values, amount in samples:
            family.add_metric(values, amount)
        self.families.append(family)

    def collect(self) -> Iterable[Metric]:
        return self.families


async def render(gateway: Gateway, caller: Caller) -> bytes:
    """Return this part of the metrics page, for the caller's project or, for an operator, all."""
    scope, now, gauges = caller.scope(caller.role is Role.OPERATOR), time.time(), _Gauges([])
    spending = await budgets.every(gateway, caller, scope is None)
    gauges.add("budget_amount", "The budget for this period.", ["project"], (([b.project], b.amount) for b in spending))
    gauges.add("budget_spent", "The cost in this period.", ["project"], (([b.project], b.spent) for b in spending))
    storage = [
        await gateway.db.read(storage_limit.measure, project, limit)
        for project, limit in storage_limit.limits(gateway.config).items()
        if scope in (None, project)
    ]
    gauges.add("storage_limit_bytes", "What it may keep.", ["project"], (([s.project], s.limit or 0) for s in storage))
    gauges.add("storage_used_bytes", "What it keeps.", ["project"], (([s.project], s.used) for s in storage))
    refused = [(list[str](), float(gateway.settings.problem is not None))]
    gauges.add("config_refused", "1 while this replica runs on older settings than it was given.", [], refused)
    lags = (([name], passes.lag) for name, passes in gateway.progress.controllers.items())
    gauges.add("controller_lag_seconds", "By how much a pass that succeeds is overdue.", ["controller"], lags)
    backlogs, labels = await gateway.db.read(deliveries.backlogs, scope), ["project", "channel"]
    pending = (([each.project, each.channel], each.pending) for each in backlogs)
    gauges.add("notices_pending", "Notices that have yet to arrive.", labels, pending)
    ages = (([each.project, each.channel], now - (each.oldest or now)) for each in backlogs)
    gauges.add("notice_delay_seconds", "The age of the oldest pending notice.", labels, ages)
    failing = ((list(names), 1) for names in await gateway.db.read(schedules.problems, scope))
    gauges.add("schedule_problem", "1 while it cannot submit its job.", ["project", "schedule"], failing)
    return generate_latest(gauges)
