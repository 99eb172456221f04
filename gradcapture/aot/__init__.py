"""Graphs from the compiler, ahead of time: `trace`, the `torch.compile` backend and `dynamo_and_dump`."""
