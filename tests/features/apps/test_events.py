"""Apps' events. Those that need Serve itself are checked in test_on_local_clusters.py."""

from types import SimpleNamespace
from unittest import mock

import pytest

from raygate.features.apps import controller
from raygate.store.jobs import events

TRACEBACK = "Replica failed:\nTraceback (most recent call last):\n  File x\nOSError: the disk is full\nRetrying."


def test_deploying_and_removing_are_on_the_stream_once_each(start_held):
    gateway = start_held()
    client = gateway.client(gateway.token_for("ada"))
    for _ in range(2):
        client.deploy_apps({"applications": [{"name": "shop", "import_path": "a:app"}]})
    gateway.client().delete_app("shop")

    assert [(each.type, each.name, each.user, each.message) for each in client.events() if each.kind == "app"] == [
        ("app.deployed", "shop", "ada", "app shop was deployed by ada"),
        ("app.removed", "shop", "ada", "app shop was removed by admin"),
    ]


@pytest.mark.parametrize(
    ("proven", "before", "now", "expected"),
    [
        (False, "DEPLOYING", "RUNNING", [("running", "app shop is running")]),
        (False, "RUNNING", "RUNNING", [("running", "app shop is running")]),
        (False, "DEPLOYING", "DEPLOY_FAILED", []),
        (True, "RUNNING", "RUNNING", []),
        (True, "RUNNING", "UNHEALTHY", [("unhealthy", "app shop: OSError: the disk is full")]),
        (True, "DEPLOYING", "DEPLOY_FAILED", [("unhealthy", "app shop: OSError: the disk is full")]),
        (True, "UNHEALTHY", "UNHEALTHY", []),
        (True, "UNHEALTHY", "RUNNING", [("running", "app shop is running")]),
    ],
)
def test_only_a_change_of_serves_status_is_an_event(proven, before, now, expected):
    version = SimpleNamespace(project="default", name="shop", user="ada", proven=proven)
    with mock.patch.object(events, "emit") as emit:
        controller._report_status(None, version, {"status": before}, {"status": now, "message": TRACEBACK})
    assert [call.args[2:] for call in emit.call_args_list] == expected
