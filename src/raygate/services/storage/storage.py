"""Gives jobs their storage, hands it on to a rerun, and reads it."""

import dataclasses
import os
from collections.abc import AsyncIterator, Collection
from urllib.parse import quote, unquote

from raygate.blobs.trees import Tree
from raygate.domain.access.callers import Caller
from raygate.domain.capacity.clusters import ClusterSpec
from raygate.domain.errors import Conflict, Forbidden, NotFound
from raygate.domain.jobs.records import Job
from raygate.domain.jobs.storage import Storage, default_root, is_default, is_folder, new_key, parts_of
from raygate.domain.jobs.storage_views import LeftOut, StorageFile, StoragePage
from raygate.services.gateway import Gateway
from raygate.services.job_lookup import find
from raygate.services.storage.places import check_within_reach, root_on_cluster, tree_of
from raygate.store.db.database import Tx
from raygate.store.jobs import jobs, storage

_FORMER_GROUP = "group"
"""The member name under which a job that was rerun on its own keeps the storage of its former group."""


async def variables_for(gateway: Gateway, job: Job, cluster: ClusterSpec) -> dict[str, str]:
    """Return RAYGATE_STORAGE and RAYGATE_GROUP_STORAGE for an attempt, each only if its cluster can reach it.

    A storage is recorded before any attempt learns of it, and stays where it is when the configuration changes.
    """
    settings = gateway.config.projects.get(job.owner)
    choices = [*([settings.storage] if settings and settings.storage else []), default_root(cluster.run_as)]
    root = next((root for root in choices if root_on_cluster(gateway, root, cluster)), None)

    def assign_storage(tx: Tx) -> dict[str, Storage | None]:
        top, member = _address(tx, job)

        def of(member: str, job_id: str) -> Storage | None:
            if root is None:
                return storage.get(tx, top.seq, member)
            new = Storage(project=job.owner, backend=cluster.backend, root=root, key=new_key(job_id))
            return storage.add(tx, top.seq, member, new)

        shared = storage.get(tx, top.seq, _FORMER_GROUP) or (of("", top.id) if member else None)
        return {"RAYGATE_STORAGE": of(member, job.id), "RAYGATE_GROUP_STORAGE": shared}

    found = await (gateway.db.read if root is None else gateway.db.write)(assign_storage)
    for each in filter(None, found.values()):
        if is_folder(each.root):
            gateway.backends.host.storage_folders.add((each.project, each.root))
        check_within_reach(gateway, each.root, cluster)
    return {
        name: f"{seen}/{each.key}"
        for name, each in found.items()
        if each and (seen := root_on_cluster(gateway, each.root, cluster))
    }


def hand_on(tx: Tx, old: Job, new: Job, *, resume: bool, failed: bool = False, stale: Collection[int] = ()) -> None:
    """Give a new job what its rerun of `old` keeps.

    With `resume` that is all storage. With `failed` it is the group's, and that of the members that succeeded, apart
    from the `stale` steps and their members. A member that is rerun on its own always keeps its group's.
    """
    top, member = _address(tx, old)
    jobs.lock(tx, top.seq)  # Or it might be removed meanwhile, and its storage with it.
    if resume:
        if not old.state.ended:
            raise Conflict(f"job {old.id} is {old.state}, and may still write to its storage; stop it first")
        if other := storage.unended_owner(tx, top.seq, member):
            raise Conflict(f"job {other} has the storage of job {old.id}, and has not ended; wait for it, or stop it")
        if not storage.hand_on(tx, top.seq, member, new.seq) and old.started_at:
            raise Conflict(f"job {old.id} has no storage to resume from: it had none, or that has expired")
    elif failed:
        storage.hand_on(tx, top.seq, member, new.seq, succeeded_in=(top.project, top.id), but=stale)
    if shared := _of_group(tx, top) if member else storage.get(tx, top.seq, _FORMER_GROUP):
        storage.add(tx, new.seq, _FORMER_GROUP, shared)


async def page(gateway: Gateway, caller: Caller, job_id: str, path: str, cursor: str | None, limit: int) -> StoragePage:
    """Return a page of the files at or under `path`, in order of path, and of what cannot be fetched among them."""
    tree, key = await _open(gateway, caller, job_id)
    # A cursor is quoted, since it may be a name that is not UTF-8.
    after = unquote(cursor, errors="surrogateescape").split("/") if cursor else []
    found = await tree.entries(key, parts_of(path), after, limit + 1)
    return StoragePage(
        items=[each for each in found[:limit] if isinstance(each, StorageFile)],
        left_out=[
            dataclasses.replace(each, name=os.fsencode(each.name).decode(errors="backslashreplace"))
            for each in found[:limit]
            if isinstance(each, LeftOut)
        ],
        next_cursor=quote(found[limit - 1].name, errors="surrogateescape") if found[limit:] else None,
    )


async def read(gateway: Gateway, caller: Caller, job_id: str, path: str) -> tuple[int, AsyncIterator[bytes]]:
    """Return a file's size and content."""
    tree, key = await _open(gateway, caller, job_id)
    if (parts := parts_of(path)) and (found := await tree.read(key, parts)):
        return found
    raise NotFound(f"the storage of job {job_id} has no file {path}; `raygate storage ls` lists them")


async def _open(gateway: Gateway, caller: Caller, job_id: str) -> tuple[Tree, str]:
    """Return the tree that has a job's storage, and its key there.

    Raises if the caller or the gateway cannot read it.
    """

    def look(tx: Tx) -> Storage:
        job = find(tx, caller, job_id)
        if job.is_guest:
            raise Forbidden(f"job {job.id} ran another project's program, whose storage stays there")
        top, member = _address(tx, job)
        if found := _of_group(tx, top) if job.kind else storage.get(tx, top.seq, member):
            return found
        if not job.started_at:
            raise NotFound(f"job {job.id} has no storage, since it has not started")
        raise NotFound(f"job {job.id} has no storage: that has expired, or project {job.owner} has no `storage` key")

    found = await gateway.db.read(look)
    tree = tree_of(gateway, found.project, found.root)
    if tree and await tree.has(found.key):
        return tree, found.key
    place = "the machine that ran it" if is_default(found.root) else f"{found.root}/{found.key}"
    raise Conflict(f"the storage of job {job_id} is at {place}, where this gateway cannot see it; read it from a job")


def _of_group(tx: Tx, group: Job) -> Storage | None:
    return storage.get(tx, group.seq, _FORMER_GROUP) or storage.get(tx, group.seq, "")


def _address(tx: Tx, job: Job) -> tuple[Job, str]:
    """Return the key of a job's storage row: its top-level job, and its suffix as a member of that."""
    top = (jobs.get(tx, job.root) if job.root else None) or job
    return top, job.id.removeprefix(top.id)
