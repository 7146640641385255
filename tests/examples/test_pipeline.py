"""The example of Ray Data, Train, an evaluation and Serve, as its own instructions say to run it."""

from pathlib import Path

import pytest

from tests.support.stand_in import roomy
from tests.support.terminal import Terminal
from tests.support.waiting import PATIENCE

pytestmark = [pytest.mark.ray, pytest.mark.slowest]


def test_the_pipeline_ends_with_an_app_that_answers(start_gateway, tmp_path):
    gateway = start_gateway(roomy(cpu=2, memory="4Gi"))
    user = Terminal(tmp_path, gateway)
    (user.folder / "examples").symlink_to(Path(__file__).parents[2] / "examples")
    lines = (user.folder / "examples/pipeline/pipeline.yaml").read_text().splitlines()

    done = user.shell("\n".join(line[1:] for line in lines if line.startswith("#   raygate")), timeout=3 * PATIENCE)

    assert done.returncode == 0, done.stdout + done.stderr
    price = gateway.http().get("/apps/default/prices", params={"area": 80, "rooms": 3}).json()["price"]
    assert price == pytest.approx(50 + 3 * 80 + 10 * 3, abs=2)
    [pipeline] = (info for info in gateway.client().jobs() if not info.id.startswith("apps-"))
    assert any(file["name"].startswith("flats/part=held_out/") for file in user.json(f"storage ls {pipeline.id}"))
