"""A Harbor environment for Coppice: `harbor run --env coppice_harbor:Coppice`."""

from .environment import Coppice

__all__ = ["Coppice"]
