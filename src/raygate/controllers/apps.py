from raygate.services.gateway import Gateway


async def run(gateway: Gateway) -> None:
    pass
