"""How long the sweep of a cluster's Ray jobs rests, on a simulated clock."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from raygate.controllers.clusters import ray_jobs


@pytest.mark.parametrize(("listing", "deleting", "rest"), [(0.1, 50, 60), (10, 0, 200), (500, 0, 1200)])
def test_only_a_slow_listing_lengthens_the_rest(listing, deleting, rest):
    clock = mock.Mock(return_value=0)

    def taking(seconds):
        async def call(*_):
            clock.return_value += seconds

        return call

    session = SimpleNamespace(ray=None, poller=SimpleNamespace(list_all=taking(listing)))
    sleep = mock.AsyncMock(side_effect=asyncio.CancelledError)
    fakes = {"time": SimpleNamespace(monotonic=clock), "asyncio": SimpleNamespace(sleep=sleep)}
    with mock.patch.multiple(ray_jobs, _sweep=taking(deleting), **fakes), pytest.raises(asyncio.CancelledError):
        asyncio.run(ray_jobs.keep_sweeping(None, "one", SimpleNamespace(session=session)))
    sleep.assert_awaited_once_with(rest)
