import contextlib

import psutil

from tests.support.outages import ride_out_a_full_disk
from tests.support.stand_in import roomy


@contextlib.contextmanager
def no_room(gateway):
    """As near to a full disk as a test comes without privileges. The server's own log still fits."""
    server = psutil.Process(gateway.process.pid)
    before = server.rlimit(psutil.RLIMIT_FSIZE)
    server.rlimit(psutil.RLIMIT_FSIZE, (100_000, before[1]))
    yield
    server.rlimit(psutil.RLIMIT_FSIZE, before)


def test_when_no_file_can_grow_writes_get_503_reads_go_on_and_nothing_is_lost(start_gateway, stand_in):
    gateway = start_gateway(roomy(), storage="local", prepare=stand_in.prepare)
    ride_out_a_full_disk(gateway, stand_in, no_room(gateway))
