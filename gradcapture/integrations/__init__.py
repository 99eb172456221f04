"""Joins the recorder to other tools: wandb, Hydra, torchrun, accelerate and transformers."""
