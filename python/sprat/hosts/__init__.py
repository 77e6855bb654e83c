"""Adapters for the engines that sprat plugs into."""
