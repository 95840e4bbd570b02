"""Defines the inputs of training code: a pool of records, and a runner for parallel work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mefa_server.stats.arrays import Bools, Floats, Ints, Labels


@dataclass(frozen=True)
class Pool:
    """Encoded records in random order. Code that receives only a pool cannot depend on roles."""

    x: Floats
    y: Labels
    class_count: int  # 0 if `y` is a regression target
    image_shape: tuple[int, ...] = ()  # height, width and channels, where a row of x is an image
    # Other encodings of the same records, dense or sparse, which some families use as `x`.
    views: Mapping[str, Any] = field(default_factory=dict)
    excluded_mask: Bools | None = None  # records that an ensemble predicts, but never trains on

    def __len__(self) -> int:
        return len(self.y)

    @property
    def output_count(self) -> int:
        """The number of model outputs: one for each class, or one for regression."""
        return self.class_count or 1

    def take(self, records: Ints | Bools) -> Pool:
        """Return the selected `records` with their views. The exclusion mask is not copied."""
        views = {name: x[records] for name, x in self.views.items()}
        return Pool(self.x[records], self.y[records], self.class_count, self.image_shape, views)

    def select_view(self, view: str) -> Pool:
        """Return a pool whose `x` is the view named `view`, or the original `x` for ""."""
        x, shape = (self.views[view], ()) if view else (self.x, self.image_shape)
        return Pool(x, self.y, self.class_count, shape)


class Runner(Protocol):
    """Executes a function on many items, possibly in parallel."""

    def __call__[Shared, Item, Result](
        self,
        stage: str,
        work: Callable[[Shared, Item], Result],
        shared: Shared,
        items: Sequence[Item],
        /,
    ) -> list[Result]:
        """Return `work(shared, item)` for each of `items`, in order.

        `stage` names the step in progress.
        """
