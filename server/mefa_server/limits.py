"""Defines the limits on requests and tenants, which docs/reference/limits.md lists for users."""

from mefa._common import decompression, delimited
from mefa_server.errors import InvalidInputError

MAX_UPLOAD_BYTES = 2 * 2**30
MAX_PHOTO_UPLOAD_BYTES = 32 * 2**30  # the photos are never all in memory at once
MAX_PHOTO_PIXELS = 64_000_000
MAX_UNPACKED_BYTES = decompression.MAX_UNPACKED_BYTES
# Reading an upload has a base limit on memory and CPU time, plus an increment per input byte.
# Deflate's highest compression ratio is 1,032 to 1.
READING_BYTES, READING_BYTES_PER_BYTE = 512 * 2**20, 4_000
READING_SECONDS, READING_SECONDS_PER_BYTE = 30, 1e-4
MAX_CELLS = 500_000_000
MAX_WORKBOOK_CELLS = 50_000_000
MAX_COLUMNS = delimited.MAX_COLUMNS  # also limits the values per record of array data
MAX_CELL_BYTES = 2_000_000  # enough for a long book
MAX_CLASSES = 1_000
MIN_RECORDS = 100
MIN_CONTROLS = 10
MAX_NAME_CHARACTERS = 1_000
MAX_REQUEST_ID_CHARACTERS = 128
MAX_MESSAGE_BYTES = 16 * 2**20
MAX_PAGE_SIZE = 1_000
MAX_QUEUED_JOBS = 100  # per tenant
JOB_TIME_SLICE_SECONDS = 120  # after this time, a job yields to another tenant's job
# Other calls have a separate limit of the same size. One token can use a third of the limit.
MAX_OPEN_STREAMS = 6_000
MAX_TRANSFERS = 32  # uploads and downloads in progress, per tenant
MAX_SPOOLED_BYTES = 2 * 2**30  # per tenant; above this, no new transfer starts
MAX_PENDING_BYTES = 256 * 2**20  # received messages that are not yet processed, per tenant
IDLE_TIMEOUT_SECONDS = 3_600
REQUEST_TIMEOUT_SECONDS = 30  # to receive the message of a call that has a single request
# These three limits apply to one message, and count every duplicate.
MAX_ANSWERS = 250_000
MAX_ANSWER_BATCHES = 20_000  # one for each query of the longest audit
MAX_ANSWER_VALUES = 20_000_000  # answers × classes
MAX_STUDY_MODELS = 3_000
MAX_STUDY_PROBABILITIES = 1_000_000_000  # models × records predicted × classes
MAX_LAYERS = 8
MAX_LAYER_WIDTH = 4_096
MAX_RECIPIENTS = 1_000
MAX_ERASED_KEYS = 100_000  # per call


def validate_name(name: str) -> str:
    """Return `name`, or raise InvalidInputError if it exceeds `MAX_NAME_CHARACTERS`."""
    if len(name) > MAX_NAME_CHARACTERS:
        raise InvalidInputError(
            f"The name {name[:40]!r}... has {len(name):,} characters, which is over the limit of "
            f"{MAX_NAME_CHARACTERS:,} characters. Shorten it."
        )
    return name
