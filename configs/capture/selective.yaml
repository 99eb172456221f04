# Also write the graph of some gradients alone. Narrow it with 'capture.wrt=[*.attn.*]'.
defaults:
  - default
  - _self_

wrt: ["*weight"]
formats: [code, table]
