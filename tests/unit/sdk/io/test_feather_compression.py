"""The SDK's uploads stay below the server's limit on the compression ratio."""

import numpy as np
import pyarrow as pa
import pytest

from mefa._io.serialization import serialize_feather


@pytest.mark.slow
def test_the_compression_ratio_of_an_upload_stays_below_the_limit():
    table = pa.table({"zeros": np.zeros(5_000_000)})
    assert table.nbytes < 300 * len(serialize_feather(table))
