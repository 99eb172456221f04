"""The `gradcapture` config group of users' Hydra apps, with one option for each preset in configs/capture/.

Putting configs/ on the search path would be shorter, but would make `capture` and `wandb` config groups in every
Hydra app, and so break the override `wandb=true` of an app that has such a key.
"""

import yaml
from hydra.core.config_store import ConfigStore

from gradcapture.config.composition import config_dir
from gradcapture.config.schema import Config


def register() -> None:
    sections = {name: vars(section) for name, section in vars(Config()).items()}
    for path in (config_dir() / "capture").glob("*.yaml"):
        preset = yaml.safe_load(path.read_bytes())
        preset.pop("defaults", None)
        node = {**sections, "capture": sections["capture"] | preset}
        ConfigStore.instance().store(group="gradcapture", name=path.stem, node=node, provider="gradcapture")
