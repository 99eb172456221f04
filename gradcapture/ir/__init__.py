"""The graph type: plain typed data, with no torch import."""

from gradcapture.ir.fingerprint import Fingerprint
from gradcapture.ir.graph import Gap, Graph
from gradcapture.ir.named import Snapshot, State
from gradcapture.ir.node import PHASES, Collective, FunctionCall, Node, Phase, Region, Role, Source, StreamWait, Wait
from gradcapture.ir.placement import Sharding
from gradcapture.ir.run import RankInfo, Run
from gradcapture.ir.value import Constant, Storage, Value

__all__ = [
    "PHASES",
    "Collective",
    "Constant",
    "Fingerprint",
    "FunctionCall",
    "Gap",
    "Graph",
    "Node",
    "Phase",
    "RankInfo",
    "Region",
    "Role",
    "Run",
    "Sharding",
    "Snapshot",
    "Source",
    "State",
    "Storage",
    "StreamWait",
    "Value",
    "Wait",
]
