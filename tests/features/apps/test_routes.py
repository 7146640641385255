"""Serve's routes lag behind a deploy. At no point in between may a request without a token reach a private app."""

from types import SimpleNamespace

import pytest

from raygate.domain.apps.records import AppVersion, to_run
from raygate.features.apps.app_routes import destination
from raygate.rayclient.endpoint import Endpoint

PROXY = Endpoint(url="http://127.0.0.1:9")


def versions(*specs):
    same = {"project": "p", "secrets": [], "sealed": "", "packages": {}, "user": "u", "deployed_at": 0}
    return [
        AppVersion(
            id=number,
            name=name,
            route=route,
            public="public" in traits,
            accepted=True,
            token_digest="",
            proven="proven" in traits,
            failure="it failed" if "failed" in traits else None,
            **same,
        )
        for number, (name, route, *traits) in enumerate(specs, 1)
    ]


ROOT = ("root", "/", "proven")
OPEN = ("open", "/open", "public", "proven")


@pytest.mark.parametrize(
    ("wished", "live", "path", "reached"),
    [
        ([ROOT, OPEN], {"root": "/", "open": "/open"}, "/open/x", True),
        ([ROOT, OPEN], {"root": "/", "open": "/open"}, "/opened", False),
        ([ROOT, OPEN], {"root": "/"}, "/open", False),
        ([ROOT, OPEN, ("open", "/moved", "public")], {"root": "/", "open": "/open"}, "/open", False),
        ([ROOT, OPEN, ("open", "/moved", "public", "failed")], {"root": "/", "open": "/open"}, "/open", True),
        ([OPEN, ("open", "/open")], {"open": "/open"}, "/open", False),
        ([("open", "/open", "proven"), ("open", "/open", "public")], {"open": "/open"}, "/open", False),
        ([OPEN], {"open": "/open", "removed": "/open/inner"}, "/open/inner", False),
        ([OPEN, ("new", "/open/inner")], {"open": "/open"}, "/open/inner", False),
        ([("heir", "/open", "public")], {"removed": "/open"}, "/open", False),
    ],
)
def test_a_request_without_a_token_goes_through_only_where_wish_and_fact_agree(wished, live, path, reached):
    observed = {name: {"route": route, "serving": True} for name, route in live.items()}
    found = SimpleNamespace(versions=versions(*wished), observed=observed, host=SimpleNamespace(project="p"))
    leads_to = destination(found, PROXY, path)
    assert (leads_to.public and leads_to.proxy is PROXY) == reached


def test_a_failed_version_falls_back_unless_its_old_route_is_taken():
    failed = [("a", "/x", "proven"), ("a", "/y", "failed")]
    assert [version.id for version in to_run(versions(*failed))] == [1]
    assert [version.id for version in to_run(versions(*failed, ("b", "/x")))] == [3]
