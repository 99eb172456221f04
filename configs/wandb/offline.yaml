defaults:
  - disabled
  - _self_

mode: offline
