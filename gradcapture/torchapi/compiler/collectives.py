"""Makes `dist.all_reduce` and its kin traceable, as Dynamo does, by calling their functional forms. Private to torch.

Their own ops do not declare what they write, so functionalization would drop the result without a word.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch._subclasses.fake_tensor import UnsupportedOperatorException

from gradcapture.torchapi.compiler.aot_autograd import CREATE_NODE
from gradcapture.torchapi.patches import Patches


class _Finished:
    """For `async_op=True`. In the graph, the wait comes at once."""

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return True

    is_completed = wait


def _functional(function: Any, _: Any, *args: Any, **kwargs: Any) -> _Finished | None:
    from torch.distributed._functional_collectives import REDUCE_OP_TO_STR, traceable_collective_remaps

    if function not in traceable_collective_remaps:
        raise NotImplementedError(f"torch has no functional form of dist.{function.__name__}")
    given = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    later = given.pop("async_op", False)
    if "op" in given:
        given["op"] = REDUCE_OP_TO_STR[given["op"]]
    traceable_collective_remaps[function](**given)
    return _Finished() if later else None


@contextlib.contextmanager
def functional_collectives() -> Iterator[None]:
    """Each collective first asks whether an override wants it. A function mode would miss those in backward."""
    thread = threading.get_ident()
    patches = Patches()

    def here(replacement: Any) -> Any:
        return lambda original: lambda *a, **k: (replacement if threading.get_ident() == thread else original)(*a, **k)

    def refuse_the_rest(original: Any) -> Any:
        def create_node(tracer: Any, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(target, "namespace", None) == "c10d" and threading.get_ident() == thread:
                raise NotImplementedError(f"torch has no functional form of {target}")
            return original(tracer, kind, target, *args, **kwargs)

        return create_node

    if dist.is_available() and dist.is_initialized():
        patches.wrap(dist.distributed_c10d, "has_torch_function", here(lambda tensors: True))
        patches.wrap(dist.distributed_c10d, "handle_torch_function", here(_functional))
        patches.wrap(*CREATE_NODE, refuse_the_rest)
    try:
        yield
    except UnsupportedOperatorException as error:  # older torch fails before the node, for want of a fake kernel
        if error.func.namespace != "c10d":
            raise
        refusal = NotImplementedError(f"torch has no functional form of {error.func}")
        raise refusal.with_traceback(error.__traceback__) from None
    finally:
        patches.restore()
