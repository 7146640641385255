from fastapi import FastAPI

from raygate.services.gateway import Gateway


def add_pages(app: FastAPI, gateway: Gateway) -> None:
    pass
