"""This module implements `RecordMatcher` for photos and for texts.

A photo is matched by its pixels, by its bytes or, if it was re-encoded, by its path. A text
that was cleaned or edited is matched by its letters, or by its word n-grams.
"""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mefa.v1.datasets_pb2 import VALUE_TYPE_TEXT, Column, Dataset
from mefa_server.data.coded_table import MISSING_CODE, CodedColumn, CodedTable, Codes, sample_evenly
from mefa_server.data.record_kinds import find_photo_column
from mefa_server.data.table import decode_dictionary, get_value_type
from mefa_server.datasets.files import DatasetFiles, load_listing
from mefa_server.datasets.linking import NearDuplicateMatch, RecordLinks
from mefa_server.datasets.photo_reading import normalize_release_paths
from mefa_server.datasets.resources import CatalogSnapshot, format_dataset_title
from mefa_server.datasets.schemas import find_prose_columns
from mefa_server.errors import PreconditionError
from mefa_server.formats.cell_codes import compute_table_codes
from mefa_server.formats.datasets import PhotoListing
from mefa_server.linkage.links import join_tables
from mefa_server.stats.arrays import Bools, Floats, Ints

_MAX_COMPARED_PHOTOS = 2_000
# An unrelated photo is then more similar to the one at its path than to every decoy with
# probability 1/21.
_DECOY_COUNT = 20
_MIN_SIMILAR_SHARE = 0.2
# This many additional similar photos are required if the dataset names differ.
_CHANCE_MATCH_MARGIN = 5

_NGRAM_SIZE = 4  # words
_MAX_TEXT_CHARACTERS = 20_000  # only this prefix of each text is read
_TEXT_BATCH_BYTES = 2**23
_MAX_UNSAMPLED_BYTES = 2**24  # above this size, the n-grams are subsampled
_MAX_DOCUMENT_FREQUENCY = 3  # an n-gram in more rows of one side is boilerplate
# The fraction is relative to the text that has fewer n-grams.
_MIN_SHARED_NGRAMS, _MIN_SHARED_FRACTION = 4, 0.6
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class PhotoMatcher:
    """A matcher of re-encoded or edited photos that have the paths of missing stored photos.

    Attributes:
        table: The coded table. Its first column has the code under which the tenant already stores
            each photo's contents.
        uploaded_codes: The codes of the photos as uploaded.
    """

    def __init__(self, snapshot: CatalogSnapshot, arrow: pa.Table, listing: PhotoListing) -> None:
        self._snapshot, self._listing = snapshot, listing
        self._stored_listings = {
            each.id: load_listing(snapshot.files, each.id)
            for each in reversed(list(snapshot.datasets.values()))
            if each.has_photos
        }
        self._codes = _resolve_codes(
            listing, list(self._stored_listings.values()), _load_stored_codes(snapshot)
        )
        name = find_photo_column(arrow.schema) or arrow.column_names[0]
        others = [each for each in compute_table_codes(arrow).columns.values() if each.name != name]
        self.table = CodedTable([CodedColumn(name, self._codes), *others])
        self.uploaded_codes = CodedColumn(name, listing.codes[:, 0].copy())

    def find_matches(self, links: RecordLinks) -> list[NearDuplicateMatch]:
        """Return matches for the rows in `links.is_new`, from the newest dataset first."""
        listing, codes = self._listing, self._codes
        is_unmatched, matches = links.is_new.copy(), []
        for dataset_id, stored_listing in self._stored_listings.items():
            dataset = self._snapshot.datasets[dataset_id]
            rows, originals = _pair_by_path(
                listing, codes, np.flatnonzero(is_unmatched), stored_listing
            )
            has_same_name = dataset in links.same_name_datasets
            if len(rows) and _are_reencoded(
                listing, rows, stored_listing, originals, codes, has_same_name
            ):
                # Match by code, so that a photo's copies at other paths get the same role.
                by_code = dict(zip(codes[rows].tolist(), originals.tolist(), strict=True))
                rows = np.flatnonzero(np.isin(codes, codes[rows]))
                originals = np.array([by_code[code] for code in codes[rows].tolist()])
                matches.append(NearDuplicateMatch(dataset, rows, originals))
                is_unmatched[rows] = False
        return matches


def _load_stored_codes(snapshot: CatalogSnapshot) -> Codes:
    """Return the codes of all stored photos and arrays, which are an index's first column."""
    layers = [
        layer
        for each in snapshot.cohorts
        for layer in snapshot.list_layers(each)
        if layer.has_index
    ]
    columns = (snapshot.cohort_files.load_index(layer.id).columns[0] for layer in layers)
    code_arrays = [each.values for each in columns if each.values.dtype == np.uint64]
    return np.concatenate([np.zeros(0, np.uint64), *code_arrays])


def _resolve_codes(
    listing: PhotoListing, stored_listings: list[PhotoListing], stored_codes: Codes
) -> Codes:
    """Return each photo's stored code if it has one, and otherwise the code of its pixels.

    A file is also matched by its bytes, because another decoder may produce different pixels.
    """
    pixel_codes, by_digest = listing.codes[:, 0], dict[str, int]()
    for stored_listing in stored_listings:
        by_digest |= zip(stored_listing.digests, stored_listing.codes[:, 0].tolist(), strict=True)
    previous_codes = map(by_digest.get, listing.digests, pixel_codes.tolist(), strict=True)
    candidate_codes = np.column_stack([listing.codes, np.array(list(previous_codes), np.uint64)])
    first_known = np.isin(candidate_codes, stored_codes).argmax(axis=1)
    resolved_codes = candidate_codes[np.arange(len(candidate_codes)), first_known]
    is_replaced = resolved_codes != pixel_codes
    replacements = dict(
        zip(pixel_codes[is_replaced].tolist(), resolved_codes[is_replaced].tolist(), strict=True)
    )
    return np.array([replacements.get(code, code) for code in pixel_codes.tolist()], np.uint64)


def _pair_by_path(
    listing: PhotoListing, codes: Codes, rows: Ints, stored_listing: PhotoListing
) -> tuple[Ints, Ints]:
    """Pair `rows` with the missing rows of `stored_listing` that had the same or a similar path."""
    missing_rows = np.flatnonzero(~np.isin(stored_listing.codes[:, 0], codes)).tolist()
    stored_rows = np.full(len(rows), -1, np.int64)
    # The most exact match is last, so it takes precedence.
    for normalize_path in (_get_parent_and_stem, _get_stem, str):
        by_path = {normalize_path(stored_listing.paths[row]): row for row in missing_rows}
        matched_rows = np.array(
            [by_path.get(normalize_path(listing.paths[row]), -1) for row in rows], np.int64
        )
        stored_rows = np.where(matched_rows >= 0, matched_rows, stored_rows)
    return rows[stored_rows >= 0], stored_rows[stored_rows >= 0]


def _get_parent_and_stem(path: str) -> str:
    """Return the part of `path` that survives a split into train/ and val/ directories."""
    return "/".join(_get_stem(path).split("/")[-2:])


def _get_stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def _are_reencoded(
    listing: PhotoListing,
    new_rows: Ints,
    stored_listing: PhotoListing,
    stored_rows: Ints,
    codes: Codes,
    has_same_name: bool,
) -> bool:
    """Return whether the photos that are paired by path are versions of the same photos.

    Unrelated directories often share paths such as cat/1.jpg. So most stored photos must be in the
    upload, or enough pairs must have similar thumbnails.
    """
    if np.isin(stored_listing.codes[:, 0], codes).mean() > 0.5:
        return True
    pairs = sample_evenly(np.arange(len(new_rows)), _MAX_COMPARED_PHOTOS)
    rotations = [
        _to_unit_vectors(np.rot90(listing.thumbnails[new_rows[pairs]], n, (1, 2))) for n in range(4)
    ]

    def compute_similarity(rows: Ints) -> Floats:
        other = _to_unit_vectors(stored_listing.thumbnails[rows % len(stored_listing.paths)])
        return np.asarray(np.max([(each * other).sum(axis=1) for each in rotations], axis=0))

    decoy_similarity = np.max(
        [compute_similarity(stored_rows[pairs] + n) for n in range(1, _DECOY_COUNT + 1)], axis=0
    )
    similar_count = np.count_nonzero(compute_similarity(stored_rows[pairs]) > decoy_similarity)
    return bool(
        similar_count
        > _MIN_SIMILAR_SHARE * len(pairs) + (0 if has_same_name else _CHANCE_MATCH_MARGIN)
    )


def _to_unit_vectors(thumbnails: Ints) -> Floats:
    """Return `thumbnails` as centred unit vectors, whose dot products are correlations."""
    flat = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    flat -= flat.mean(axis=1, keepdims=True)
    return np.asarray(flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(min=1))


def has_same_files(snapshot: CatalogSnapshot, dataset: Dataset, listing: PhotoListing) -> bool:
    """Return whether `dataset` has the paths and files of `listing`."""
    if not dataset.has_photos:
        return False
    new_files, stored_files = (
        (bool(each.table_name), sorted(zip(each.paths, each.digests, strict=True)))
        for each in (listing, load_listing(snapshot.files, dataset.id))
    )
    return new_files == stored_files


def reject_photos_sealed_as_text(
    snapshot: CatalogSnapshot, arrow: pa.Table, listing: PhotoListing, is_new: Bools
) -> None:
    """Raise PreconditionError if the new photos' paths were already sealed as a text column.

    The two datasets would give the same photos different roles.
    """
    name, paths = find_photo_column(arrow.schema), set(compress(listing.paths, is_new))
    for dataset in snapshot.datasets.values() if name and paths else ():
        if dataset.controls and Column(name=name, type=VALUE_TYPE_TEXT) in dataset.columns:
            cells = DatasetFiles(snapshot.files, dataset.id).read_columns([name])[0].drop_null()
            stored_paths = set(normalize_release_paths(cells.to_pylist()))
            if 2 * len(paths & stored_paths) > min(len(listing.paths), len(stored_paths)):
                raise PreconditionError(
                    f"These paths are in {format_dataset_title(dataset)} as text, and sealing "
                    "their photos would draw other controls. If its release was never shared, "
                    "delete it and seal again. Otherwise register its members and controls, with "
                    "`photos`."
                )


@dataclass(frozen=True)
class TextMatcher:
    """A matcher of `texts`, the new table's prose columns, with the texts of stored datasets.

    It ignores dataset names and column names, because a copy can be uploaded under any.
    """

    snapshot: CatalogSnapshot
    texts: pa.Table

    def find_matches(self, links: RecordLinks) -> list[NearDuplicateMatch]:
        """Return matches for the rows in `links.is_new`, by equal letters and then by overlap."""
        # A cohort's first holder has the records that its newest holder has dropped.
        holders = (
            self.snapshot.list_cohort_datasets([cohort_id]) for cohort_id in self.snapshot.cohorts
        )
        datasets = {d.id: d for each in holders for d in (*each[-1:], *each[:1])}
        is_unmatched, matches = links.is_new.copy(), []
        for dataset in datasets.values():
            if not is_unmatched.any() or (stored := self._read_texts(dataset)) is None:
                continue
            has_same_width = stored.num_columns == self.texts.num_columns
            for match_texts in [_match_letters] * has_same_width + [_match_ngrams]:
                if len(rows := np.flatnonzero(is_unmatched)):
                    indices, originals = match_texts(self.texts.take(rows), stored)
                    matches.append(NearDuplicateMatch(dataset, rows[indices], originals))
                    is_unmatched[rows[indices]] = False
        return matches

    def _read_texts(self, dataset: Dataset) -> pa.Table | None:
        files = DatasetFiles(self.snapshot.files, dataset.id)
        names = [each.name for each in dataset.columns if each.type == VALUE_TYPE_TEXT]
        names = names and find_prose_columns(pa.table(next(files.iter_batches()).select(names)))
        return files.read_columns(names) if names else None


def _match_letters(new: pa.Table, old: pa.Table) -> tuple[Ints, Ints]:
    """Pair the rows whose texts differ only in punctuation, accents or spaces, however short."""
    new_codes, old_codes = (compute_table_codes(_normalize_texts(each)) for each in (new, old))
    pairs = dict(zip(new_codes.names, old_codes.names, strict=True))
    originals = join_tables(new_codes, old_codes, pairs, pairs).old_rows
    has_letters = np.any(
        [each.get_codes() != MISSING_CODE for each in new_codes.columns.values()], axis=0
    )
    rows = np.flatnonzero((originals >= 0) & has_letters)
    return rows, originals[rows]


def _normalize_texts(table: pa.Table) -> pa.Table:
    """Return `table` without accents, punctuation or spaces in its texts."""
    return pa.table(
        [_keep_alphanumerics(decode_dictionary(column)) for column in table.columns],
        table.column_names,
    )


def _keep_alphanumerics(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if get_value_type(column.type) != "TEXT":
        return column
    distinct = pc.unique(column)
    text = distinct.cast(pa.large_string())
    letters = pc.replace_substring_regex(pc.utf8_normalize(text, "NFKD"), r"[^\pL\pN]+", "")
    # Numbers and dates are unchanged, because their punctuation is significant.
    normalized = pc.if_else(pc.match_substring_regex(text, r"\pL\pL"), letters, text)
    return normalized.take(pc.index_in(column, distinct, skip_nulls=False))


def _match_ngrams(new: pa.Table, old: pa.Table) -> tuple[Ints, Ints]:
    """Find the rows of `new` whose text overlaps a row of `old`.

    Args:
        new: The text columns of the new table.
        old: The text columns of the stored table.

    Returns:
        The indices of those rows in `new`, and for each the index of the row of `old` with which it
        shares the most n-grams.
    """
    sides = _concatenate_texts(new.columns), _concatenate_texts(old.columns)
    stride = 1 + max(side.nbytes for side in sides) // _MAX_UNSAMPLED_BYTES
    ngrams = [_hash_ngrams(side, stride) for side in sides]
    common = pd.concat(
        [
            side["ngram"][_count_document_frequency(side) > _MAX_DOCUMENT_FREQUENCY]
            for side in ngrams
        ]
    ).unique()
    new_ngrams, old_ngrams = (side[~side["ngram"].isin(common)] for side in ngrams)
    shared = new_ngrams.merge(old_ngrams, on="ngram").value_counts(["row_x", "row_y"]).reset_index()
    counts = (
        frame["row"].value_counts()[shared[name]].to_numpy()
        for frame, name in ((new_ngrams, "row_x"), (old_ngrams, "row_y"))
    )
    threshold = np.maximum(_MIN_SHARED_FRACTION * np.minimum(*counts), _MIN_SHARED_NGRAMS)
    best = shared[shared["count"] >= threshold].drop_duplicates("row_x")
    return best["row_x"].to_numpy(), best["row_y"].to_numpy()


def _count_document_frequency(ngrams: pd.DataFrame) -> pd.Series[int]:
    """Return, for each entry of `ngrams`, the number of rows that contain its n-gram."""
    return ngrams.groupby("ngram")["ngram"].transform("size")


def _concatenate_texts(columns: Sequence[pa.ChunkedArray]) -> pa.Array:
    texts = (decode_dictionary(column).cast(pa.large_string()).fill_null("") for column in columns)
    truncated = (pc.utf8_slice_codeunits(column, 0, _MAX_TEXT_CHARACTERS) for column in texts)
    return pc.binary_join_element_wise(
        *truncated, pa.scalar(" ", pa.large_string())
    ).combine_chunks()


def _hash_ngrams(texts: pa.Array, stride: int) -> pd.DataFrame:
    """Return the hash and row of each distinct n-gram, keeping one in `stride` hashes."""
    step, parts = max(len(texts) * _TEXT_BATCH_BYTES // max(texts.nbytes, 1), 1), []
    for start in range(0, len(texts), step):
        split = pc.split_pattern_regex(pc.utf8_lower(texts.slice(start, step)), r"[^\pL\pN]+")
        rows, words = pc.list_parent_indices(split).to_numpy(), split.flatten().dictionary_encode()
        hashes = pd.util.hash_array(words.dictionary.to_numpy(False))[words.indices.to_numpy()]
        count = max(len(hashes) - _NGRAM_SIZE + 1, 0)
        ngrams = np.zeros(count, np.uint64)
        for offset in range(_NGRAM_SIZE):
            ngrams = ngrams * _HASH_MULTIPLIER + hashes[offset : offset + count]
        is_kept = (rows[:count] == rows[_NGRAM_SIZE - 1 :]) & (
            (ngrams >> np.uint64(32)) % stride == 0
        )
        parts.append(pd.DataFrame({"ngram": ngrams[is_kept], "row": start + rows[:count][is_kept]}))
    return pd.concat(parts).drop_duplicates()
