from raygate.domain.rayjob.job import convert

__all__ = ["convert"]
