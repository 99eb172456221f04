"""`gradcapture.replay`, for one rank's graph or for all the ranks of a Run."""

from __future__ import annotations

import warnings
from typing import overload

from gradcapture.errors import ConfigError, GradcaptureWarning
from gradcapture.execute.replay.all_ranks import Replays, replay_run, replay_together
from gradcapture.execute.replay.one_rank import Replay, replay_graph
from gradcapture.ir import Graph, Run
from gradcapture.passes.part import Part


@overload
def replay(source: Graph, /) -> Replay: ...
@overload
def replay(source: Run, /) -> Replays: ...
def replay(source: Graph | Run, /) -> Replay | Replays:
    """Run what was captured with `tensors=true`. Warns, and sets `.ok` to False, if it does not match.

    A graph runs alone, on what its collectives delivered in the job. A Run's ranks run together and feed each other.

    >>> gradcapture.replay(graph)
    <Replay of rank 0, step 2: 31 results match the recording bit for bit>
    >>> gradcapture.replay(run).of(rank=1, step=2).gradients["head.weight"]
    """
    result: Replay | Replays
    if isinstance(source, Run):
        result = replay_run(source)
    elif isinstance(source, Part):
        (result,) = replay_together([source])
    elif isinstance(source, Graph):
        result = replay_graph(source)
    else:
        raise ConfigError(f"replay takes a Graph or a Run, not a {type(source).__name__}; see gradcapture.load")
    if not result.ok:
        warnings.warn(f"replay does not match: {result.verdict()}", GradcaptureWarning, stacklevel=2)
    return result
