"""Sends captures and sweeps to wandb."""
