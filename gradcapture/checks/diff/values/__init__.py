"""How two runs differ in the tensors that they computed."""
