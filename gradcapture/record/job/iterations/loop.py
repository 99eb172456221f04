"""The shape of the job's training loop, as learnt from where one step trained and updated."""

from __future__ import annotations

from collections.abc import Iterable

from gradcapture.record.job.iterations.positions import Position, Stretch, calls_around, is_before, loops_around


class Iteration:
    """`work` is where the step last began a forward pass, and `anchor` where the job set up its training."""

    def __init__(self, work: Position, update: Position, anchor: Position) -> None:
        self._work = work
        self._update = update
        self.updates_first = is_before(update, work)
        """The loop applies the last round's gradients at its top."""

        def innermost(stretches: Iterable[Stretch]) -> Stretch | None:
            # A loop around the set-up too is a sweep's, a test runner's or a notebook's.
            return next((each for each in stretches if each.contains(work) and not each.contains(anchor)), None)

        self.loop = innermost(loops_around(update))
        self._body = self.loop or innermost(calls_around(update))

    def has_begun_again(self, position: Position) -> bool:
        """Whether the job has gone round the loop since the update."""
        if self.loop is None or not self.loop.contains(position):
            return False
        return is_before(position, self._work) or (position == self._work != self._update)

    def goes_on_at(self, position: Position) -> bool:
        """Whether it is in the loop and below the update, in a loop whose passes so far have been above it."""
        if self.loop is None or self.updates_first:
            return False
        return self.loop.contains(position) and is_before(self._update, position)

    def contains(self, position: Position) -> bool:
        """Whether it is in the loop or, where there is none, in the call that trained and updated."""
        return self._body is not None and self._body.contains(position)

    def side_loop(self, position: Position) -> Stretch | None:
        """The outermost loop around the position that is no part of training, such as an evaluation's."""
        return outermost_loop(position, without=(self._work, self._update))


def outermost_loop(position: Position, without: Iterable[Position]) -> Stretch | None:
    """The outermost loop around the position that is around none of the others."""
    others = list(without)
    loops = [loop for loop in loops_around(position) if not any(map(loop.contains, others))]
    return loops[-1] if loops else None
