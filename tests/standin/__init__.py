"""A stand-in accelerator, "standin", for the tests of the device path on a machine with no GPU.

It has two devices with memory of their own, streams and events, autograd's device threads, and a backend with NCCL's
conventions. It is as slow as a device may be: work takes effect only for the streams that have waited for it, and for
the host after a sync. So a read on the wrong stream always gets stale data, or NaN.

It shows no timing, no device assert, no reuse of freed memory, and no write that overtakes a read. Its kernels are the
CPU's, and a graph that it captures replays as nothing.

Importing `standin.device` cannot be undone, so its tests run in processes of their own: see tests/accelerator.py.
"""
