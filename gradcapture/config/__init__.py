"""Settings: the schema, and the ways to fill it. Hydra is imported only to read KEY=VALUE strings."""

from gradcapture.config.schema import CaptureConfig, Config, WandbConfig
from gradcapture.config.sources import resolve

__all__ = ["CaptureConfig", "Config", "WandbConfig", "resolve"]
