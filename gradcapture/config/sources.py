"""`resolve`: settings in any of the forms that `attach` takes."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gradcapture.config.checking import SECTIONS, build, by_key
from gradcapture.config.schema import CaptureConfig, Config
from gradcapture.errors import ConfigError


def resolve(config: Any = None) -> Config:
    """A new, checked Config. Raises ConfigError for an unknown key or a bad value.

    These all give the same:

        resolve({"capture": {"steps": [0]}})        # a dict or a DictConfig
        resolve({"capture.steps": 0})
        resolve({"steps": range(1)})
        resolve(["capture.steps=[0]"])
        resolve("settings.yaml")
    """
    if isinstance(config, str) and "=" in config and not os.path.exists(config):
        config = [config]
    if isinstance(config, str | os.PathLike):
        from gradcapture.config.yaml_file import read_yaml

        path = Path(os.path.expanduser(config))
        try:
            return _from_mapping(read_yaml(path))
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
    if config is None or (isinstance(config, Sequence) and not config):
        return Config()
    if isinstance(config, Config):
        return _from_mapping({section: getattr(config, section) for section in SECTIONS})
    if isinstance(config, CaptureConfig):
        return _from_mapping({"capture": config})
    if isinstance(config, Mapping):
        return _from_mapping(config)
    if isinstance(config, Sequence) and all(isinstance(item, str) for item in config):
        from gradcapture.config.composition import compose_settings

        return build(Config, compose_settings(Config, list(config)))
    raise ConfigError(
        "the config must be a dict, a DictConfig, a list of KEY=VALUE strings or the path of a YAML file, "
        f"not {type(config).__name__}."
    )


def plain(node: Any) -> Any:
    """An OmegaConf node as dicts and lists, with its interpolations filled in."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        node = node if OmegaConf.is_config(node) else OmegaConf.create(node)
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"cannot work out {error.full_key}: {str(error).splitlines()[0]}") from None


def _from_mapping(mapping: Mapping[Any, Any]) -> Config:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf:
        mapping = {
            name: plain(value) if omegaconf.OmegaConf.is_config(value) else value
            for name, value in (plain(mapping) if omegaconf.OmegaConf.is_config(mapping) else mapping).items()
        }
    return build(Config, by_key(mapping))
