"""Warnings about a recipient name that resembles a known one."""

import pytest

from mefa_server.datasets.releases import get_similar_recipient_notes


@pytest.mark.parametrize(
    ("known", "new", "is_similar"),
    [
        *(("acme", new, True) for new in ("Acme Inc.", "acem", "acm", "Acmé", "A.C.M.E.")),
        ("Acme Inc", "The Acme Corporation", True),
        ("Globex Research", "globex", True),
        ("licensee-01", "licensee 1", True),
        ("licensee-01", "licensee-02", False),
        ("licensee-1", "licensee-11", False),
        ("client-a", "client-b", False),
        ("north bank", "south bank", False),
        ("acme", "apex", False),
        ("acme", "acme", False),
        ("!", "?", False),
    ],
)
def test_similar_recipient_names_are_distinguished_from_a_numbered_series(known, new, is_similar):
    assert bool(get_similar_recipient_notes(new, ["other", known])) == is_similar
