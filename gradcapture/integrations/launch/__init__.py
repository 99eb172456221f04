"""`gradcapture launch`: a Hydra app that starts each job under torchrun."""
