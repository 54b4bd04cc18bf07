"""The pages of one of an engine's contexts. Page p is on rank p % world."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from ringfold import _arrays, _places


class Page(NamedTuple):
    memory: Any
    address: int
    writer: object
    """Only the table with this mark may write to it."""


class Growth(NamedTuple):
    """The pages from `first` on, once some tokens are appended. Other ranks' are None."""

    first: int
    pages: list[Page | None]
    length: int


class Table:
    """Memory is freed when the last table lets go of it."""

    def __init__(self, page_tokens: int, token_bytes: int, rank: int, world: int) -> None:
        self.page_tokens, self.token_bytes = page_tokens, token_bytes
        self._rank, self._world = rank, world
        self.length = self._first = 0
        self._pages: list[Page | None] = []  # From the first that is not evicted.
        self._mark = object()
        self.place: _places.Place | None = None  # Of its last step, if that left it pages.

    @property
    def evicted(self) -> int:
        return self._first * self.page_tokens

    @property
    def bytes(self) -> int:
        return len(self._pages) * self.page_tokens * self.token_bytes

    def prefix(self, length: int) -> Self:
        """A table that shares the pages. Either will copy the last before it writes to that."""
        twin = copy.copy(self)
        twin._pages, twin._mark, self._mark = self._pages.copy(), object(), object()
        twin.truncate(length)
        return twin

    def truncate(self, length: int) -> None:
        if length == 0:
            self._first, self.place = 0, None
        del self._pages[-(-length // self.page_tokens) - self._first :]
        self.length = length

    def allocate(self, evicted: int, length: int) -> None:
        """Gives an empty table pages on the host. They move to the device of its first step."""
        self._first, self.length = evicted // self.page_tokens, evicted
        self._pages, self.length = self.grow(length - evicted, _places.HOST).pages, length

    def filled(self) -> Iterator[tuple[int, Any]]:
        """Each page's rank and, if that is this one, the bytes of its tokens."""
        for index, page in enumerate(self._pages, self._first):
            size = (self.length - index * self.page_tokens) * self.token_bytes
            yield index % self._world, None if page is None else page.memory[:size]

    def move_to(self, place: _places.Place) -> None:
        if not isinstance(place, _places.Gpu):
            return
        if self.place is None and self._pages:
            moved = [page and self._new_page(place) for page in self._pages]
            for old, new in zip(filter(None, self._pages), filter(None, moved), strict=True):
                new.memory.copy_(_arrays.to_torch(old.memory))
            self._pages, self.place = moved, place
        elif self.place and self.place.stream != place.stream:
            for page in filter(None, self._pages):
                place.current.claim(page.memory)

    def grow(self, tokens: int, place: _places.Place) -> Growth:
        """Allocates, and changes nothing."""
        first, filled = divmod(self.length, self.page_tokens)
        pages = self._pages[first - self._first :]
        if tokens and filled and (last := pages[0]) is not None and last.writer is not self._mark:
            pages[0] = twin = self._new_page(place)
            twin.memory[: filled * self.token_bytes] = last.memory[: filled * self.token_bytes]
        for page in range(first + len(pages), -(-(self.length + tokens) // self.page_tokens)):
            pages.append(self._new_page(place) if page % self._world == self._rank else None)
        return Growth(first, pages, self.length + tokens)

    def addresses(self, growth: Growth, first_column: int) -> list[int]:
        """This rank's row of the block table, from a column on. An evicted page is 0."""
        start = first_column * self._world + self._rank
        evicted = range(start, self._first, self._world)
        start += len(evicted) * self._world
        pages = self._pages[start - self._first : growth.first - self._first : self._world]
        pages += growth.pages[start + len(pages) * self._world - growth.first :: self._world]
        return [0] * len(evicted) + [page.address for page in pages if page]

    def keep(self, growth: Growth, place: _places.Place, evict_before: int) -> None:
        self._pages[growth.first - self._first :] = growth.pages
        self.length, self.place = growth.length, place if growth.length else None
        if (count := evict_before // self.page_tokens - self._first) > 0:
            del self._pages[:count]
            self._first += count

    def _new_page(self, place: _places.Place) -> Page:
        return Page(*place.page(self.page_tokens * self.token_bytes), self._mark)
