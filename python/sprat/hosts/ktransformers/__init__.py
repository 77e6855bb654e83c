"""A stand-in for kt-kernel's `KTMoEWrapper` that runs experts from their original checkpoint."""

from sprat.hosts.ktransformers.wrapper import KTMoEWrapper

__all__ = ["KTMoEWrapper"]
