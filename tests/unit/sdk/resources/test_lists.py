"""`PagedList` behaves like a list, and fetches only the pages that it needs."""

import copy
import itertools
import pickle

import pytest

import mefa
from mefa._resources.lists import Page, PagedList

ITEMS = list(range(8))
PAGE_SIZE = 3


class PageSource:
    """Serves `ITEMS` in pages, and records the token of each successful request."""

    def __init__(self):
        self.tokens, self.error = [], None

    def __call__(self, token):
        if self.error:
            raise self.error
        self.tokens.append(token)
        start = int(token or 0)
        stop = start + PAGE_SIZE
        return Page(ITEMS[start:stop], str(stop) if stop < len(ITEMS) else "")


@pytest.mark.parametrize(
    ("operation", "page_count"),
    [
        (bool, 1),
        (lambda items: items[2], 1),
        (lambda items: items[3], 2),
        (lambda items: items[:3], 1),
        (lambda items: items[1:5:2], 2),
        (lambda items: list(itertools.islice(items, 3)), 1),
        (lambda items: 4 in items, 2),
        (lambda items: items.index(4), 2),
        (lambda items: items[-1], 3),
        (len, 3),
        (repr, 3),
        (lambda items: [list(items), list(items)], 3),
        (lambda items: list(reversed(items)), 3),
        (lambda items: [*zip(items, items, strict=True)], 3),
        (lambda items: items + [9], 3),  # noqa: RUF005
        (lambda items: [9] + items, 3),  # noqa: RUF005
        (lambda items: items + items, 3),
        (copy.copy, 3),
        (lambda items: pickle.loads(pickle.dumps(items)), 3),
    ],
)
def test_an_operation_matches_a_list_and_fetches_only_required_pages(operation, page_count):
    source = PageSource()
    assert operation(PagedList(source)) == operation(ITEMS)
    assert source.tokens == ["", "3", "6"][:page_count]


def test_every_slice_matches_a_list():
    bounds = [None, *range(-10, 11)]
    for start, stop, step in itertools.product(bounds, bounds, [None, 2, -1, -3]):
        assert PagedList(PageSource())[start:stop:step] == ITEMS[start:stop:step]


@pytest.mark.parametrize(("index", "error"), [(8, IndexError), (-9, IndexError), ("0", TypeError)])
def test_an_invalid_index_raises_as_for_a_list(index, error):
    with pytest.raises(error):
        PagedList(PageSource())[index]


def test_equality_matches_a_list():
    items = PagedList(PageSource())
    assert items == ITEMS == items == PagedList(PageSource())
    assert items != ITEMS[:PAGE_SIZE]
    assert items != tuple(ITEMS)


def test_modifying_a_copy_does_not_change_the_list():
    items = PagedList(PageSource())
    for duplicate in (items[:], list(items), copy.copy(items)):
        duplicate.clear()
    assert items == ITEMS


@pytest.mark.parametrize("error", [mefa.UnavailableError("outage"), KeyboardInterrupt()])
def test_a_failed_fetch_can_be_repeated(error):
    items = PagedList(source := PageSource())
    source.error = error
    with pytest.raises(type(error)):
        len(items)
    source.error = None
    assert items == ITEMS


def test_an_empty_page_does_not_end_the_list():
    pages = {"": Page([], "a"), "a": Page([], "b"), "b": Page([1], "")}
    assert PagedList(pages.get)
    assert list(PagedList(pages.get)) == [1]
