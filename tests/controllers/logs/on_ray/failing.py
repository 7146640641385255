"""Jobs that go wrong, each in its own way."""

import os
import sys
import threading
import time

import ray


@ray.remote(num_cpus=0, resources={"far": 1})
def parse(row):
    print(f"parsing row {row} with {os.environ['WORD']}")
    print("a warning", file=sys.stderr)
    if row == 7:
        raise ValueError(f"bad row {row} for {os.environ['WORD']}")


@ray.remote(num_cpus=0, resources={"tight": 1})
class Cache:
    def fill(self):
        self.held = b"x" * 200 * 2**20
        time.sleep(600)


@ray.remote(num_cpus=0, resources={"far": 1})
class Account:
    def transfer(self):
        word, lock = os.environ["WORD"], threading.Lock()
        threading.current_thread().name = f"holder of {word}"
        print("taking the lock")
        with lock, lock:
            return word


@ray.remote(num_gpus=9)
def train():
    pass


def raises():
    ray.init(log_to_driver=False)
    for row in (6, 7):
        ray.get(parse.remote(row))


def exhausts():
    ray.init()
    cache = Cache.remote()  # An older Ray drops an actor whose handle has no name.
    ray.get(cache.fill.remote())


def deadlocks():
    ray.init()
    accounts = [Account.remote() for _ in range(2)]
    ray.get([account.transfer.remote() for account in accounts])


def demands():
    ray.init()
    ray.get(train.remote())


def sleeps():
    time.sleep(600)
