"""The dashboard and the alert rules that are shipped, against the metrics of a real gateway."""

import json
import re
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import promql_parser
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from raygate.domain.states import Cause
from tests.support.receivers import ON_LOOPBACK, Receiver
from tests.support.stand_in import StandIn, roomy
from tests.support.waiting import until

ROOT = Path(__file__).parents[3]
RULES = [
    rule for group in yaml.safe_load((ROOT / "monitoring/alerts.yaml").read_text())["groups"] for rule in group["rules"]
]
PANELS = json.loads((ROOT / "monitoring/dashboard.json").read_text())["panels"]
# Each query, with the text that names labels of its result.
QUERIES = [(rule["expr"], str(rule["annotations"])) for rule in RULES]
QUERIES += [(target["expr"], target["legendFormat"]) for panel in PANELS for target in panel["targets"]]


def scrape(gateway, token=None):
    page = gateway.http(token).get("/metrics").raise_for_status().text
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


@pytest.fixture(scope="module")
def gateway(start_for_module):
    config = {
        "flavors": {"default": {"backend": "local", "price": {"cpu": 1}}},
        "projects": {"default": {"budget": {"amount": 50}, "storage_limit": "1Ki"}, "other": {}},
    }
    with StandIn() as stand_in, closing(Receiver(lambda request: 500)) as receiver:
        gateway = start_for_module(roomy(ON_LOOPBACK | config), prepare=stand_in.prepare)
        client = gateway.client()
        client.set_channel("ops", receiver.url)
        client.submit("echo hello", notify="ops").wait()
        client.set_secret("KEY", "a secret value")
        client.set_schedule("needy", "true", cron="* * * * * *", secrets=["KEY"], paused=True)
        client.delete_secret("KEY")
        client.resume_schedule("needy")
        until(lambda: client.channels()[0].pending and client.schedule("needy").problem)
        yield gateway


@pytest.fixture(scope="module")
def labels(gateway):
    """The names of each metric's labels. Prometheus itself adds `up`."""
    found = defaultdict(set, up={"job"})
    for sample in scrape(gateway):
        found[sample.name] |= sample.labels.keys()
    return dict(found)


def labels_of(node, labels):
    """The labels of an expression's result. Fails if it names a metric or a label that does not exist."""
    match node:
        case promql_parser.VectorSelector():
            for matcher in node.matchers.matchers:
                assert matcher.name in labels[node.name]
                assert matcher.name != "cause" or set(matcher.value.split("|")) <= {"none", *Cause}
            return labels[node.name]
        case promql_parser.MatrixSelector():
            return labels_of(node.vector_selector, labels)
        case promql_parser.AggregateExpr():
            grouped = set(node.modifier.labels if node.modifier else ())
            assert grouped <= labels_of(node.expr, labels)
            return grouped
        case promql_parser.BinaryExpr():
            left, right = labels_of(node.lhs, labels), labels_of(node.rhs, labels)
            assert left is None or right is None or left == right, "the two sides would never match"
            return right if left is None else left
        case promql_parser.Call():
            return labels_of(node.args[-1], labels)
        case promql_parser.ParenExpr():
            return labels_of(node.expr, labels)
    assert isinstance(node, promql_parser.NumberLiteral)
    return None


@pytest.mark.parametrize(("query", "text"), QUERIES, ids=range(len(QUERIES)))
def test_a_query_names_only_metrics_and_labels_that_exist(labels, query, text):
    named = set(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", text))
    assert named <= labels_of(promql_parser.parse(query), labels)


@pytest.mark.parametrize(
    "query", ["raygate_absent", "max by (user) (raygate_queue_waiting)", 'raygate_budget_spent{a="b"}']
)
def test_the_check_objects_to_what_does_not_exist(labels, query):
    with pytest.raises((AssertionError, KeyError)):
        labels_of(promql_parser.parse(query), labels)


def test_a_projects_gauges_are_shown_only_to_it_and_to_operators(gateway):
    def of_projects(token=None):
        return {sample.name: sample.value for sample in scrape(gateway, token) if "project" in sample.labels}

    shown = of_projects()
    assert shown.pop("raygate_notice_delay_seconds") > 0
    assert shown.pop("raygate_budget_spent") == pytest.approx(gateway.client().usage().total.cost)
    assert shown == {
        "raygate_budget_amount": 50,
        "raygate_storage_limit_bytes": 1024,
        "raygate_storage_used_bytes": len("hello\n"),
        "raygate_notices_pending": 1,
        "raygate_schedule_problem": 1,
    }
    assert of_projects(gateway.token_for("eve", "other")) == {}
