"""The Serve app that the pipeline deploys."""

from ray import serve


@serve.deployment
class Prices:
    def __init__(self, weights):
        self.base, self.per_area, self.per_room = weights

    def __call__(self, request):
        area, rooms = (float(request.query_params[name]) for name in ("area", "rooms"))
        return {"price": round(self.base + self.per_area * area + self.per_room * rooms)}


def build(arguments):
    return Prices.bind(arguments["weights"])
