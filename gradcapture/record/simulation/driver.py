"""Runs the script once for each simulated rank, in a process of its own. Does not import torch."""

from __future__ import annotations

import dataclasses
import os
import secrets
import subprocess
import sys
import time

from gradcapture.config import Config
from gradcapture.config.schema import SIMULATED_RUN, SIMULATION_START
from gradcapture.errors import ConfigError

_RANKS_PER_NODE = 8


def simulate(config: Config, target: list[str]) -> int:
    """`target` is the command line from the script on. Returns the first exit status that is not 0."""
    from gradcapture.config.overrides import arguments_for

    world_size = config.simulate.world_size
    assert world_size is not None
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ConfigError("a simulation starts its own ranks; run `gradcapture run simulate...` without torchrun")
    run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    started = time.time()
    ranks = config.simulate.ranks
    capture = dataclasses.replace(config.capture, dir=config.capture.dir or f"gradcapture-runs/{run_id}")
    settings = arguments_for(dataclasses.replace(config, capture=capture))
    command = [sys.executable, "-m", "gradcapture", "run", *settings]
    # The lowest rank goes last, because it sends the finished capture to wandb.
    for rank in sorted(ranks, reverse=True):
        rank_variables = {
            "RANK": rank,
            "WORLD_SIZE": world_size,
            "LOCAL_RANK": 0,  # whatever the rank, it has only this machine's first device
            "LOCAL_WORLD_SIZE": min(world_size, _RANKS_PER_NODE),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500,
            SIMULATED_RUN: run_id,
            SIMULATION_START: started,
        }
        environment = {**os.environ, **{name: str(value) for name, value in rank_variables.items()}}
        status = subprocess.call([*command, *target], env=environment)
        if status:
            return status if status > 0 else 128 - status
    return 0
