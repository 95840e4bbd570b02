"""The sandbox's memory limit stops a small Arrow file that decompresses to gigabytes."""

import time

import numpy as np
import pyarrow as pa
import pytest

import mefa
from tests.support.data import make_customers
from tests.support.servers import Server

pytestmark = pytest.mark.slow

UNCOMPRESSED_BYTES = 3 * 2**30
TIMEOUT_SECONDS = 20


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        Server(tmp_path_factory.mktemp("arrow") / "store") as server,
        server.create_client() as connected,
    ):
        yield connected


@pytest.mark.parametrize("create_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_an_oversized_batch_is_rejected_by_the_memory_limit(client, tmp_path, create_writer):
    table = pa.table({"zeros": np.zeros(UNCOMPRESSED_BYTES // 8)})
    path, options = tmp_path / "zeros.arrow", pa.ipc.IpcWriteOptions(compression="zstd")
    with create_writer(str(path), table.schema, options=options) as writer:
        writer.write_table(table)
    assert path.stat().st_size < 120_000

    start_time = time.monotonic()
    with pytest.raises(mefa.LimitError, match="bytes of memory, the limit for a file of its size"):
        client.seal(path)
    assert time.monotonic() - start_time < TIMEOUT_SECONDS
    assert client.seal(make_customers(200, 0)).members == 180
