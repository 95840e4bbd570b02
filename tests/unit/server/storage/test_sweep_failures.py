"""`Store.sweep` when a directory cannot be removed."""

import errno
import shutil

import pytest

from mefa.v1.datasets_pb2 import Dataset
from mefa_server.storage.catalogue import generate_id
from mefa_server.storage.store import Store, StoreLocation


@pytest.mark.parametrize("error", [OSError(errno.EIO, "failed"), RuntimeError("as S3's errors")])
def test_a_failed_removal_is_retried_and_blocks_no_other(tmp_path, monkeypatch, error):
    def remove_unless_stuck(path, **options):
        if path.name == stuck_id:
            raise error
        remove_tree(path, **options)

    store, remove_tree = Store(StoreLocation(tmp_path)), shutil.rmtree
    stuck_id, other_id = generate_id(Dataset), generate_id(Dataset)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", remove_unless_stuck)
        for dataset_id in (stuck_id, other_id):
            store.files.put(dataset_id, "table", b"records")
            with store.write("tenant") as catalogue:
                catalogue.add(Dataset(id=dataset_id))
            store.delete("tenant", Dataset, dataset_id)
    assert (store.files.list_names(stuck_id), store.files.list_names(other_id)) == (["table"], [])
    assert [store.has_remaining_files([each]) for each in (stuck_id, other_id)] == [True, False]
    store.sweep()
    assert store.files.list_names(stuck_id) == []
