"""The signals by which a job may ask to be stopped."""

from typing import Annotated, Literal

from pydantic import BeforeValidator


def _full_name(signal: object) -> str:
    name = f"SIG{str(signal).strip().upper().removeprefix('SIG')}"
    if name not in ("SIGTERM", "SIGINT"):
        raise ValueError("Ray stops a job only by SIGTERM or SIGINT; Ray Tune saves its state on SIGINT")
    return name


StopSignal = Annotated[Literal["SIGTERM", "SIGINT"], BeforeValidator(_full_name)]
