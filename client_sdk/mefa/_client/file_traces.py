"""Uploads a leaked file, to find whose copy it is."""

from collections.abc import Iterator

from mefa._io.uploads import Data
from mefa._resources.base import Ref, get_id
from mefa._resources.file_trace import FileTrace
from mefa._transport.connection import Connection
from mefa._transport.messages import ReadOptions, build_message, prepare_upload
from mefa.v1 import file_traces_pb2 as pb


def trace_file(
    connection: Connection,
    dataset: Ref,
    data: Data,
    read_options: ReadOptions,
    *,
    alpha: float | None,
    independent_changes: bool,
) -> FileTrace:
    """Implement `Client.trace_file`."""
    dataset_id = get_id(dataset)
    source, payload = prepare_upload(data, read_options)
    header = build_message(
        pb.FileTraceHeader,
        dataset_id=dataset_id,
        source=source,
        size=payload.size,
        alpha=alpha,
        independent_changes=independent_changes,
    )

    def generate_requests() -> Iterator[pb.TraceFileRequest]:
        yield pb.TraceFileRequest(header=header)
        yield from (pb.TraceFileRequest(chunk=chunk) for chunk in payload.iter_chunks())

    return FileTrace(connection.upload(connection.fingerprints.TraceFile, generate_requests).trace)
