# Save what `gradcapture replay` needs, and fingerprints that show at which op a replay departs.
defaults:
  - default
  - _self_

tensors: true
stats: ops
