"""A Harbor environment for Coppice, and a verifier that runs in a clean room.

harbor run --env coppice_harbor:Coppice --verifier coppice_harbor:CleanRoom
"""

from .environment import Coppice
from .verifier import CleanRoom

__all__ = ["CleanRoom", "Coppice"]
