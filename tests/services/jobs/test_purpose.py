"""Only the gateway can give a job a purpose."""

import contextlib

from raygate.store.jobs import jobs
from tests.support.storage import database_of


def test_neither_the_hosting_jobs_command_nor_a_rerun_gives_its_purpose(start_held):
    gateway = start_held()
    client = gateway.client()
    [app] = client.deploy_apps({"applications": [{"import_path": "a:app"}]})
    hosting = client.job(app.job)
    copies = [client.submit(hosting.info().command), hosting.rerun()]
    with contextlib.closing(database_of(gateway)) as db, db.maintenance() as tx:
        assert [jobs.by_id(tx, "default", job.id).purpose for job in (hosting, *copies)] == ["hosting", None, None]
