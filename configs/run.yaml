# What `gradcapture run` starts from. docs/config.md describes every key.
defaults:
  - capture: default
  - wandb: disabled
  - _self_
