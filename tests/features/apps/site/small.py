import os

from ray import serve


@serve.deployment(ray_actor_options={"num_cpus": 0.25}, graceful_shutdown_wait_loop_s=0.1)
class Small:
    def __init__(self, word):
        self.word = word

    def __call__(self):
        return self.word


def build(args):
    if args["word"] == "fail":
        raise RuntimeError(f"cannot log in with {os.environ['SHOP_KEY']}")
    return Small.bind(args["word"])
