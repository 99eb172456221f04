# Fingerprint every result, so that `gradcapture check` names the first op that gave a NaN or an infinity.
# All steps are kept, because most jobs run on past their first NaN.
defaults:
  - default
  - _self_

steps: all
stats: ops
formats: []
