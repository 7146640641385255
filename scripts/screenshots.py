"""Take the manual's screenshots, of made-up jobs on a real cluster: python -m scripts.screenshots"""

import contextlib
import tempfile
from pathlib import Path

from tests.support.gateway import GatewayProcess, reaches
from tests.system.browser.chromium import chromium

IMAGES = Path(__file__).parents[1] / "docs" / "images"
CONFIG = {
    "backends": {"local": {"type": "local", "cpu": 16}},
    "priority_classes": {"urgent": 100},
    "queues": {
        "research": {"cohort": "lab", "quota": {"default": {"cpu": 8}}},
        "nightly": {"cohort": "lab", "quota": {"default": {"cpu": 4}}},
    },
    "projects": {"default": {"queues": ["research", "nightly"]}},
}
SCRIPTS = {
    "train.py": "import time\nprint('epoch 1', flush=True)\ntime.sleep(600)",
    "prepare.py": "print('wrote 12 shards')",
    "evaluate.py": """
import sys
sys.tracebacklimit = 0
for shard in range(1, 8):
    print(f"shard {shard}/12  \\033[32mok\\033[0m  accuracy {0.9 + shard / 500:.3f}", flush=True)
open("shards/08.parquet")
""",
}


def fill(gateway):
    (code := gateway.folder / "code").mkdir()
    for name, text in SCRIPTS.items():
        (code / name).write_text(text)

    def submit(user, name, command, **options):
        return gateway.client(gateway.token_for(user)).submit(command, id=name, working_dir=code, **options)

    submit("ci", "prepare-data", "python prepare.py --shards 12", queue="nightly").wait()
    submit("ci", "evaluate", "python evaluate.py --split test", queue="nightly", retries=1).wait()
    for rate in (0.1, 0.3):
        reaches(submit("researcher", f"train-{rate}", f"python train.py --rate {rate}", cpus=5), "running")
    submit("researcher", "train-0.9", "python train.py --rate 0.9", cpus=5)
    submit("analyst", "retrain", "python train.py --resume", cpus=8, priority="urgent")


def main():
    IMAGES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(GatewayProcess(Path(folder), CONFIG)) as gateway:
        fill(gateway.start())
        with chromium() as browser:
            page = browser.new_page()
            page.goto(gateway.client().sign_in_link())
            for name, path, height in (("jobs", "/", 520), ("job", "/jobs/evaluate", 860)):
                page.set_viewport_size({"width": 1280, "height": height})
                page.goto(gateway.url + path)
                page.wait_for_timeout(1000)  # For the log, which a script fetches.
                page.screenshot(path=IMAGES / f"{name}.png")


if __name__ == "__main__":
    main()
