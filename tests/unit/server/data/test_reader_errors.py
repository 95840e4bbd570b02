"""Memory and I/O errors in a reader are reported as such, and not as an invalid file."""

import errno
import io

import pyarrow as pa
import pytest

from mefa_server import faults
from mefa_server.data.readers.base import ReadOptions
from mefa_server.data.reading import read_table


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["delimited", "parquet", "npz", "excel"])
@pytest.mark.parametrize(
    ("error", "cause"),
    [(MemoryError(), "out of memory"), (OSError(errno.EIO, "failed"), "input/output error")],
)
def test_a_system_error_in_a_reader_is_not_reported_as_an_invalid_file(
    file_format, error, cause, caplog
):
    class FailingFile(io.BytesIO):
        def read(self, *_):
            raise error

        readinto = read

    with pytest.raises(faults.RelayedError) as caught, faults.relay_errors():
        read_table(pa.PythonFile(FailingFile(bytes(100)), "r"), ReadOptions(format=file_format))
    assert cause in faults.report_failure(caught.value).message
    assert [record.error for record in caplog.records] == [type(error).__name__]
