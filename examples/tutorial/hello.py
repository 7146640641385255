"""The first job of the tutorial, docs/getting-started.md."""

import ray


@ray.remote
def square(number):
    return number * number


ray.init(logging_level="warning")
print("squares:", ray.get([square.remote(number) for number in range(5)]))
