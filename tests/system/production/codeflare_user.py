"""Run in CodeFlare's own environment: calls every method of its job client, and prints what each gave."""

import asyncio
import json
import sys
import time

import ray
from codeflare_sdk import RayJobClient

address, token, folder = sys.argv[1:]
client = RayJobClient(address=address, headers={"Authorization": f"Bearer {token}"}, metadata={"team": "research"})


async def tail(job_id):
    return "".join([piece async for piece in client.tail_job_logs(job_id)])


def reach(job_id, status):
    while not (now := client.get_job_status(job_id)).is_terminal() and now != status:
        time.sleep(0.1)
    return now


short = client.submit_job(
    "python greet.py",
    submission_id="short",
    runtime_env={"working_dir": folder, "env_vars": {"WHO": "CodeFlare"}},
    metadata={"raygate.priority": "5"},
    entrypoint_num_cpus=0.5,
    entrypoint_memory=2**20,
)
long = client.submit_job("sleep 600", "long")
seen = {
    "submit_job": [short, long],
    "get_address": client.get_address(),
    "tail_job_logs": asyncio.run(tail(short)),
    "get_job_logs": client.get_job_logs(short),
    "get_job_info": client.get_job_info(short).dict(),
    "get_job_status": [client.get_job_status(short), reach(long, "RUNNING")],
    "stop_job": [client.stop_job(long)[0], client.stop_job(short)[0], reach(long, "STOPPED")],
    "list_jobs": {job.submission_id: job.status for job in client.list_jobs()},
    "delete_job": client.delete_job(long)[0],
}
assert set(seen) == {name for name in vars(RayJobClient) if not name.startswith("_")}
assert not ray.is_initialized()
print(json.dumps(seen | {"ray": ray.__version__}))
