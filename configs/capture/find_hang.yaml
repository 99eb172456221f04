# Record every step and keep the last two, so that the one that hangs is on disk. Then run `gradcapture check`.
defaults:
  - default
  - _self_

steps: all
keep: 2
stats: none
formats: []
