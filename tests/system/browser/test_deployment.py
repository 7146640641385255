"""The pages as they are installed and reached."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
from playwright.sync_api import expect

from tests.support.gateway import BIN, GatewayProcess, clean_environment

CHECKOUT = Path(__file__).parents[3]


def test_the_pages_work_from_an_installed_wheel_under_a_path_prefix(page, stand_in, tmp_path, request):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    [wheel], installed = tmp_path.glob("*.whl"), tmp_path / "installed"
    install = [BIN / "uv", "pip", "install", "--offline", "--no-cache", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", installed, wheel], check=True)
    environment = clean_environment(PYTHONPATH=str(installed))
    where = subprocess.check_output([sys.executable, "-c", "import raygate; print(raygate.__file__)"], env=environment)
    assert where.startswith(bytes(installed))

    config = {"server": {"path_prefix": "/ml/gate"}, "backends": {"ray": stand_in.attached()}}
    gateway = GatewayProcess(tmp_path / "gateway", config)
    options = ["--config", gateway.config_file, "--data-dir", gateway.data_dir, "--port", "0"]
    command = [str(word) for word in (installed / "bin" / "raygate", "server", *options)]
    gateway.prepare = partial(os.execve, command[0], command, environment)
    request.addfinalizer(gateway.close)
    gateway.start()
    assert command[0] in psutil.Process(gateway.process.pid).cmdline()

    answers = []
    page.on("response", lambda answer: answers.append((answer.url, answer.status)))
    page.goto(gateway.client().sign_in_link())
    page.goto(gateway.url)
    expect(page.get_by_text(f"raygate login {gateway.url}")).to_be_visible()
    assert page.context.cookies()[0]["path"] == "/ml/gate"
    gateway.client().submit("echo under a prefix; hold", id="a job")
    page.get_by_role("link", name="a job").click()
    expect(page.get_by_role("log")).to_have_text("under a prefix")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert (download.value.suggested_filename, download.value.path().read_text()) == ("a job.log", "under a prefix\n")
    page.get_by_role("button", name="Stop", exact=True).click()
    page.get_by_role("button", name="Stop the job").click()
    expect(page.locator("#state")).to_have_text("Stopped")

    for name in ("Queues", "Clusters", "Programs", "Apps", "Tokens"):
        page.get_by_role("navigation", name="Sections").get_by_role("link", name=name).click()
        expect(page.get_by_role("heading", level=1)).to_contain_text(name, ignore_case=True)
    page.get_by_role("button", name="admin").click()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert not [(url, status) for url, status in answers if status >= 400 or not url.startswith(gateway.url)]


def test_over_plain_http_signing_in_returns_to_the_page_and_another_origin_changes_nothing(start_held, page):
    gateway = start_held()
    job, address = gateway.client().submit("true"), gateway.url.replace("127.0.0.1", "gateway.test")
    page.goto(f"{address}/jobs/{job.id}")
    page.get_by_label("Token").fill(gateway.token)
    page.keyboard.press("Enter")
    expect(page.locator("#state")).to_have_text("Queued")
    assert page.evaluate("document.cookie") == ""

    # Another port is the same site, so the browser does send the cookie.
    form = f'<form method="post" action="{address}/jobs/{job.id}/stop"><button>Go</button></form>'
    page.route("http://gateway.test:8080/", lambda route: route.fulfill(body=form, content_type="text/html"))
    page.goto("http://gateway.test:8080/")
    page.get_by_role("button").click()
    expect(page.get_by_role("alert")).to_contain_text("did not come from one of the gateway's own pages")
    assert job.info().state == "queued"
