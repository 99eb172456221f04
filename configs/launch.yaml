# What `gradcapture launch` starts from: the settings of `run`, and the job to start.
defaults:
  - capture: default
  - wandb: disabled # the demo is offline unless a mode is given
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

nproc: null # 2, or as many as the demo's plan needs

# Either the demo ...
model: null # transformer or moe
parallel: null # ddp, fsdp, tp, pp, moe, fsdp_tp or none

# ... or a script.
script: null
args: []

# Hydra's folder for a job is the capture's folder, and holds nothing else.
hydra:
  output_subdir: null
  job:
    chdir: false
  run:
    dir: ${gradcapture.folder:${capture.dir}}
  sweep:
    dir: ${gradcapture.folder:${capture.dir}}
    subdir: ${hydra.job.num}
