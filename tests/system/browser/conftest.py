import pytest
from playwright.sync_api import expect

from tests.support.stand_in import roomy
from tests.support.waiting import PATIENCE
from tests.system.browser.chromium import chromium

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A tab with no cookies. A script error, or anything that the pages' policy blocks, fails the test."""
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        yield page
    assert not problems


@pytest.fixture
def staged(start_gateway, stand_in, page):
    """A gateway on the stand-in for Ray, to which `page` is signed in."""
    gateway = start_gateway(roomy(), prepare=stand_in.prepare)
    page.goto(gateway.client().sign_in_link())
    return gateway
