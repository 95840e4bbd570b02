"""The HTML display of datasets and resource lists."""

import mefa
from mefa._resources.lists import ResourceList
from mefa.v1 import datasets_pb2
from tests.support.html_tables import HtmlTable


def test_a_dataset_shows_its_changes_and_needs_no_label():
    message = datasets_pb2.Dataset(
        name="leads", version=3, basis="BASIS_SEALED", changes={"kept": 1200, "added": 5, "gone": 2}
    )
    dataset = mefa.Dataset(None, message)
    assert (dataset.label, dataset.classes, dataset.key, dataset.group) == (None, [], None, None)
    fields = dict(HtmlTable(dataset).rows)
    assert (fields["version"], fields["label"]) == ("3", "none")
    assert fields["changes"] == "1,200 kept, 5 added, 2 gone"


def test_a_long_list_shows_its_first_and_last_rows():
    messages = [datasets_pb2.Dataset(id=str(n), basis="BASIS_SEALED") for n in range(50)]
    _, *rows = HtmlTable(ResourceList(mefa.Dataset(None, each) for each in messages)).rows
    displayed = [*range(10), "… 30 more", *range(40, 50)]
    assert [row[0] for row in rows] == list(map(str, displayed))
