"""Fits and applies the encoding that converts records to the reference models' inputs.

docs/reference/models.md describes the encoding for users.
"""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from PIL import ImageOps

from mefa._common.photos import decode_rgb_image
from mefa_server.data.record_kinds import PhotoReader, get_flat_values, get_record_shape, is_photo
from mefa_server.data.table import decode_dictionary, format_values, get_value_type
from mefa_server.errors import InvalidInputError
from mefa_server.serialization import serialized_keys, to_json_value
from mefa_server.stats.arrays import Floats

_MIN_PROSE_WORDS = 3  # on average; names and codes have fewer
_STRICT_MIN_PROSE_WORDS = 6  # addresses and company names have fewer
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
# In scripts without spaces, two characters count as one word.
_WORD_PATTERN = rf"[{_UNSPACED_SCRIPTS}]{{2}}|[^\s{_UNSPACED_SCRIPTS}]+"
_WORD_BUCKETS = 256

THUMBNAIL_SHAPE = (32, 32, 3)

_TABULAR_KINDS = ("number", "time", "category")
_CLIP_LIMIT = 50.0
_PLAIN_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)$"

_MAX_COLUMN_CATEGORIES = 100
_MAX_TOTAL_CATEGORIES = 2_000
_MIN_PIXEL_COUNT = 50  # at least this many values of similar range are scaled like pixels
DATE_FORMATS = (
    *("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%d %b %Y", "%d-%b-%Y"),
    *("%d.%m.%Y %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%b %d, %Y", "%B %d, %Y"),
)
_FORMATTED_NUMBER_PATTERN = r"^[-+−(]?\p{Sc}?\s?\p{Nd}[\p{Nd}\p{Zs}.,']*(\p{Sc}|%|\pL{1,3})?[-)]?$"


def is_prose(values: pa.ChunkedArray | pa.Array, *, strict: bool = False) -> bool:
    """Return whether `values` average enough words to be prose. `strict` raises the threshold."""
    words = pc.count_substring_regex(values, _WORD_PATTERN)
    return bool(
        (pc.mean(words).as_py() or 0) >= (_STRICT_MIN_PROSE_WORDS if strict else _MIN_PROSE_WORDS)
    )


def join_text_columns(records: pa.Table, names: Sequence[str]) -> list[str]:
    """Return one text per record, made of its cells in the columns `names`.

    Short columns come first, because encoders read only the start of a text.
    """
    columns = [
        decode_dictionary(records[name]).cast(pa.large_string()).fill_null("") for name in names
    ]
    columns.sort(key=lambda column: pc.sum(pc.binary_length(column)).as_py())
    return ["\n".join(cells) for cells in zip(*(c.to_pylist() for c in columns), strict=True)]


def _hash_words(texts: Sequence[str]) -> Floats:
    """Return a binary [text, bucket] matrix of the hash buckets that each text's words are in."""
    features = np.zeros((len(texts), _WORD_BUCKETS), np.float32)
    for row, text in zip(features, texts, strict=True):
        row[[zlib.crc32(word.encode()) % _WORD_BUCKETS for word in text.lower().split()]] = 1
    return features


def crop_central_square(contents: bytes, side: int) -> NDArray[np.uint8]:
    """Decode a photo, and return its central square as an array of shape [side, side, 3]."""
    return np.asarray(ImageOps.fit(decode_rgb_image(contents, side), (side, side)))


def _make_thumbnails(cells: Sequence[str | None], read_photo: PhotoReader) -> Floats:
    """Return one flattened thumbnail per cell, with values in [-0.5, 0.5].

    A null cell, whose record was removed before its photo was added, gives a gray thumbnail.
    """
    pixels = np.zeros((len(cells), *THUMBNAIL_SHAPE), np.float32)
    for index, cell in enumerate(cells):
        if cell:
            pixels[index] = (
                crop_central_square(read_photo(cell), THUMBNAIL_SHAPE[0]) / np.float32(255) - 0.5
            )
    return pixels.reshape(len(cells), -1)


@serialized_keys(
    name="name", kind="kind", time_format="time_format", categories="categories", centre="centre",
    scale="scale", marks_missing="marks_missing",
)  # fmt: skip
@dataclass(frozen=True)
class ColumnEncoding:
    """The fitted encoding of one feature column."""

    name: str
    kind: str  # "number", "time", "category", "text", "photo" or "ignored"
    time_format: str = ""  # for times written as text: "iso" or a strptime format
    categories: list[str] = field(default_factory=list)
    centre: list[float] = field(default_factory=list)  # one entry per value in a record
    scale: list[float] = field(default_factory=list)
    marks_missing: bool = False


@serialized_keys(columns="columns")
@dataclass(frozen=True)
class Encoding:
    """The fitted encoding of all feature columns."""

    columns: list[ColumnEncoding]

    def get_column_names(self, kind: str) -> list[str]:
        """Return the names of the columns whose encoding is `kind`."""
        return [column.name for column in self.columns if column.kind == kind]

    @property
    def is_tabular(self) -> bool:
        """Whether any column is a number, a time or a category.

        If so, `encode` omits text and photos, which would dominate the other columns.
        """
        return any(column.kind in _TABULAR_KINDS for column in self.columns)

    def encode(self, records: pa.Table, read_photo: PhotoReader | None = None) -> Floats:
        """Return a float32 matrix with one row per record.

        Raises:
            InvalidInputError: Photos must be encoded, and `read_photo` is None.
        """
        if self.is_tabular:
            parts = [
                _encode_column(decode_dictionary(records[c.name]), c)
                for c in self.columns
                if c.kind in _TABULAR_KINDS
            ]
            return np.concatenate(parts, axis=1, dtype=np.float32)
        if not self.get_column_names("photo"):
            return _hash_words(join_text_columns(records, self.get_column_names("text")))
        if read_photo is None:
            raise InvalidInputError(
                "This operation requires a table or arrays, but the records are photos."
            )
        return _make_thumbnails(records[self.get_column_names("photo")[0]].to_pylist(), read_photo)

    def to_json(self) -> bytes:
        """Return the contents of the `encoding.json` file that accompanies exported models."""
        return json.dumps(to_json_value(self)).encode()


def parse_times(text: pa.Array, time_format: str) -> pa.Array:
    """Parse `text` as timestamps. `time_format` is "iso" or a `strptime` format."""
    if time_format != "iso":
        return pc.strptime(text, time_format, "us")
    has_zone = pc.any(pc.match_substring_regex(text, r":\d\d(\.\d+)?(Z|[-+]\d\d:?\d\d)$")).as_py()
    return text.cast(pa.timestamp("us", "UTC" if has_zone else None))


def to_seconds(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert times to seconds since 1970 or since midnight, and durations to seconds."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    ticks = column.cast(pa.int32() if pa.types.is_time32(column.type) else pa.int64())
    per_second = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[column.type.unit]
    return pc.divide(ticks.cast(pa.float64(), safe=False), per_second)


def _to_numbers(column: pa.ChunkedArray, encoding: ColumnEncoding) -> Floats:
    """Return `column` as a [record, value] matrix, with NaN for missing and infinite values."""
    if pa.types.is_fixed_size_list(column.type):
        flat = get_flat_values(column)
        values: Floats = flat.astype(np.float64 if flat.itemsize > 2 else np.float32)
    else:
        if encoding.time_format:
            column = parse_times(column, encoding.time_format)
        elif get_value_type(column.type) == "TEXT":
            column = pc.if_else(
                pc.match_substring_regex(column, _PLAIN_NUMBER_PATTERN), column, None
            )
        column = to_seconds(column) if pa.types.is_temporal(column.type) else column
        values = column.cast(pa.float64(), safe=False).to_numpy()[:, None].copy()
    values[np.abs(values) > 1e30] = np.nan
    return np.asarray(values)


def _encode_column(column: pa.ChunkedArray, encoding: ColumnEncoding) -> Floats:
    if encoding.kind == "category":
        categories = pa.array(encoding.categories, column.type)
        indices = pc.index_in(column, categories).fill_null(-1).to_numpy()
        return np.asarray(indices[:, None] == np.arange(len(categories)), np.float32)
    values = _to_numbers(column, encoding)
    missing = np.isnan(values)
    values -= np.asarray(encoding.centre, values.dtype)
    values /= np.asarray(encoding.scale, values.dtype)
    values[missing] = 0
    values.clip(-_CLIP_LIMIT, _CLIP_LIMIT, out=values)
    return np.hstack([values, missing]) if encoding.marks_missing else values


def fit_encoding(records: pa.Table, *, centred: bool = True) -> tuple[Encoding, list[str]]:
    """Fit an encoding to the feature columns of `records`.

    Args:
        records: The feature columns.
        centred: Whether the encoding subtracts the mean of each number.

    Returns:
        The encoding, and notes for the owner on how columns were interpreted.

    Raises:
        InvalidInputError: Every feature is an identifier or is empty.
    """
    text_count = sum(get_value_type(column.type) == "TEXT" for column in records.schema)
    max_categories = int(
        np.clip(_MAX_TOTAL_CATEGORIES // max(text_count, 1), 2, _MAX_COLUMN_CATEGORIES)
    )
    inferred = {
        column_field.name: (ColumnEncoding(column_field.name, "photo"), "")
        if is_photo(column_field)
        else _infer_column_encoding(
            column_field.name, decode_dictionary(records[column_field.name]), max_categories
        )
        for column_field in records.schema
    }
    if all(column.kind == "ignored" for column, _ in inferred.values()):
        # Without any other feature, a suspect must be using the names or codes themselves.
        for column_field in (
            f
            for f in records.schema
            if pa.types.is_string(f.type) or pa.types.is_large_string(f.type)
        ):
            if records[column_field.name].null_count < len(records):
                inferred[column_field.name] = (
                    ColumnEncoding(column_field.name, "text"),
                    "modelled as text.",
                )
    numbers = {
        name: _to_numbers(decode_dictionary(records[name]), column)
        for name, (column, _) in inferred.items()
        if column.kind in ("number", "time")
    }
    is_image = any(len(get_record_shape(column)) > 1 for column in records.schema)
    scaled = _fit_scales({name: inferred[name][0] for name in numbers}, numbers, is_image)
    if not centred:
        scaled = {
            name: replace(encoding, centre=[0.0] * len(encoding.centre))
            for name, encoding in scaled.items()
        }
    columns = [scaled.get(name, column) for name, (column, _) in inferred.items()]
    if all(column.kind == "ignored" for column in columns):
        raise InvalidInputError(
            "Every feature is an identifier or empty, so no model can be trained. Give numbers, "
            "categories, text or photos."
        )
    notes: dict[str, list[str]] = {}
    for name, (_, note) in inferred.items():
        notes.setdefault(note, []).append(name)
    return Encoding(columns), [
        f"{format_values(names)}: {note}" for note, names in notes.items() if note
    ]


def _infer_column_encoding(
    name: str, column: pa.ChunkedArray, max_categories: int
) -> tuple[ColumnEncoding, str]:
    """Return the unscaled encoding of `column`, and a note on it or ""."""
    identifier = (
        ColumnEncoding(name, "ignored"),
        (
            "taken for an identifier. Reference models ignore it, but queries "
            "disclose it. If suspects do not need it, name it in `exclude`."
        ),
    )
    kind, non_null = get_value_type(column.type), column.drop_null()
    if not len(non_null):
        return ColumnEncoding(name, "ignored"), "empty, so reference models ignore it."
    if kind != "TEXT":
        is_identifier = (
            pa.types.is_integer(column.type)
            and pc.count_distinct(non_null).as_py() == len(non_null) >= 100
            and (name.lower().endswith("id") or np.ptp(non_null.to_numpy()) < 2 * len(non_null))
        )
        if is_identifier:
            return identifier
        return ColumnEncoding(name, "time" if kind == "TIME" else "number"), ""
    value_counts = pc.value_counts(non_null)
    values, counts = value_counts.field("values"), value_counts.field("counts")
    formats = find_time_formats(values)
    if len(formats) == 1:
        return ColumnEncoding(name, "time", formats[0]), ""
    if formats:
        note = "dates that could be day first or month first, so they are modelled as categories."
    elif number_note := _describe_malformed_numbers(non_null):
        kind = "number" if _get_match_rate(non_null, _PLAIN_NUMBER_PATTERN) > 0.9 else "ignored"
        if kind == "number" or len(values) > max_categories:
            return ColumnEncoding(name, kind), number_note
        note = number_note
    elif len(values) > max_categories and is_prose(values, strict=len(values) <= len(non_null) / 2):
        return ColumnEncoding(name, "text"), "modelled as text."
    elif len(values) > max(max_categories, len(non_null) / 2):
        return identifier
    else:
        note = (
            f"only the {max_categories} commonest values are modelled."
            if len(values) > max_categories
            else ""
        )
    # Ties are broken by value, because the order of first appearance could depend on roles.
    order = pa.table({"n": counts, "v": values}).sort_by([("n", "descending"), ("v", "ascending")])
    return ColumnEncoding(
        name, "category", categories=order["v"][:max_categories].to_pylist()
    ), note


def _get_match_rate(text: pa.ChunkedArray, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern)).as_py())


def _describe_malformed_numbers(text: pa.ChunkedArray) -> str:
    """Return a note if `text` is numeric except for units, spaces or a few cells, or else ""."""
    malformed = text.filter(pc.invert(pc.match_substring_regex(text, _PLAIN_NUMBER_PATTERN)))
    if not len(malformed) or _get_match_rate(text, _FORMATTED_NUMBER_PATTERN) <= 0.9:
        return ""
    return (
        "looks like numbers, but is read as text because of cells such as "
        f"{malformed[0].as_py()[:40]!r}. Suspects get it as text. If they expect numbers, mend "
        "the file and store it again."
    )


def find_time_formats(text: pa.Array) -> list[str]:
    """Return the formats in which every value of `text` parses as a time."""
    return [
        time_format for time_format in ("iso", *DATE_FORMATS) if _can_parse_times(text, time_format)
    ]


def _can_parse_times(text: pa.Array, time_format: str) -> bool:
    try:
        parse_times(text, time_format)
    except pa.ArrowInvalid:
        return False
    return True


def _fit_scales(
    columns: dict[str, ColumnEncoding], numbers: dict[str, Floats], is_image: bool
) -> dict[str, ColumnEncoding]:
    if not numbers:
        return {}
    values = np.concatenate(list(numbers.values()), axis=1)
    missing = np.isnan(values)
    centre = np.nansum(values, axis=0, dtype=np.float64) / np.maximum((~missing).sum(axis=0), 1)
    values = np.where(missing, 0, values - centre.astype(values.dtype))
    low, high = values.min(axis=0), values.max(axis=0)
    span = high - low
    if is_image or (len(span) >= _MIN_PIXEL_COUNT and np.median(span) >= 0.9 * span.max()):
        scale = np.full(len(span), span.max())  # standardizing would amplify rarely lit pixels
    else:
        is_binary = ((values == low) | (values == high) | missing).all(axis=0)
        scale = np.where(is_binary, span, values.std(axis=0))
    scale = np.where(scale > 0, scale, 1.0)
    fitted, start = {}, 0
    for name, block in numbers.items():
        part = slice(start, start := start + block.shape[1])
        fitted[name] = replace(
            columns[name],
            centre=centre[part].tolist(),
            scale=scale[part].tolist(),
            marks_missing=block.shape[1] == 1 and bool(missing[:, part].any()),
        )
    return fitted
