from gradcapture.config.schema import CaptureConfig, Config, WandbConfig

__all__ = ["CaptureConfig", "Config", "WandbConfig"]
