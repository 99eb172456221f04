"""The job that `gradcapture launch` runs by default: an ordinary training script, `python -m gradcapture.demo`."""
