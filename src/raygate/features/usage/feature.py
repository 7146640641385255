"""What usage reports and budgets add to the gateway."""

from pathlib import Path

from raygate.domain.access.callers import Caller
from raygate.domain.jobs.gates import Gate
from raygate.features.usage import api, budgets, controller, web
from raygate.services.gateway import Feature, Gateway, Gauge, MenuItem


async def _gauges(gateway: Gateway, caller: Caller, project: str | None) -> list[Gauge]:
    spending = await budgets.every(gateway, caller, project is None)
    return [
        Gauge("budget_amount", "The budget for this period.", ["project"], [([b.project], b.amount) for b in spending]),
        Gauge("budget_spent", "The cost in this period.", ["project"], [([b.project], b.spent) for b in spending]),
    ]


FEATURE = Feature(
    name="usage",
    routers=(api.router,),
    pages=(web.router,),
    templates=Path(__file__).with_name("templates"),
    menu=(MenuItem(80, "/usage", "Usage"),),
    controllers={"usage": controller.run},
    admission_gates={Gate.BUDGET: budgets.exhausted},
    gauges=_gauges,
)
