"""Loads a checkpoint as a transformers model whose linear layers and experts run in sprat."""

from sprat.hosts.transformers.loader import LayerReport, Loader, load

__all__ = ["LayerReport", "Loader", "load"]
