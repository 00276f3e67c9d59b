"""The E2B SDK's `Sandbox` and `AsyncSandbox`, with Coppice's own calls."""

from ._create import Carry, CarryException
from ._records import Change, Command, EndReason, Fault, Outcomes, Output, Record, Request, Turn
from ._sandbox import AsyncSandbox, Sandbox

__all__ = [
    "AsyncSandbox",
    "Carry",
    "CarryException",
    "Change",
    "Command",
    "EndReason",
    "Fault",
    "Outcomes",
    "Output",
    "Record",
    "Request",
    "Sandbox",
    "Turn",
]
