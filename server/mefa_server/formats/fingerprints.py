"""Defines the stored format of a fingerprint, other than the models that its owner can download."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mefa_server.formats.cohorts import LINED_UP, Tracing
from mefa_server.models.rival_classes import RivalClasses
from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Bools, Floats, Ints, Labels
from mefa_server.stats.query_order import QueryOrder
from mefa_server.stats.reference_statistics import Statistics, WordStatistics

ARRAYS_FILE = "fingerprint.npz"
POOL_METADATA_FILE = "roster.npz"
FEATURES_FILE = "features.arrow"  # of the pool, as first sealed
# A language fingerprint's word statistics could reveal a text, so a bundle has only its queries'.
WORDS_FILE = "words.npz"
# The first model is for probabilities or a quantity, and the second for labels. Their inputs,
# which `tasks` defines, are also part of the format.
AUTHENTICATOR_FILES = ("authentication.onnx", "authentication_labels.onnx")
UPGRADED_ORDERS_FILE = "orders.npz"  # not covered by the commitment, so each audit's plan fixes it
# These attachments have one bit per pool record, set if it is in the query order but must not be
# sent.
CHANGED_ATTACHMENT = "changed"  # its version has overwritten it; only before format 4
ERASED_ATTACHMENT = "erased"  # since the fingerprint was built


@serialized_keys(
    order="order", statistics="statistics", tracing_order="tracing_order", midpoints="midpoints",
    cohorts="cohorts", is_missing="is_gone", control_share="control_share",
    contains_near_duplicates="has_twins", is_scored="is_judged", word_digests="word_digests",
    is_changed="is_changed", rivals="rivals", influence_look_size="influence_look_size",
)  # fmt: skip
@dataclass(frozen=True)
class FingerprintArrays:
    """The arrays of a fingerprint that a bundle may disclose.

    The query orders include the records that the version no longer holds.
    """

    order: QueryOrder
    statistics: Statistics | None = None  # of the calibrated method
    tracing_order: QueryOrder | None = None  # likewise
    midpoints: Floats | None = None  # of an owner's model
    # Since format 3. Arrays have a value for each record of the pool.
    cohorts: Ints | None = None
    is_missing: Bools | None = None
    control_share: float | None = None  # of the line-up, in the cohort where it is lowest
    contains_near_duplicates: bool = False
    is_scored: Bools | None = None  # of the other methods: the records whose answers they need
    word_digests: Ints | None = None  # [record, byte]: of each record's part of WORDS_FILE
    # Since format 4: the records whose queries have current values in place of committed ones.
    is_changed: Bools | None = None
    rivals: RivalClasses | None = None  # of the calibrated method, with more than two classes
    influence_look_size: int | None = None  # None if the fingerprint has no influence test


@serialized_keys(order="order", tracing_order="tracing_order", rivals="rivals")
@dataclass(frozen=True)
class UpgradedOrders:
    """The query orders of a fingerprint from before format 4, with easy records mixed in."""

    order: QueryOrder
    tracing_order: QueryOrder
    rivals: RivalClasses | None = None  # as in `FingerprintArrays`


def compute_word_digests(statistics: WordStatistics) -> Ints:
    """Return the SHA-256 of each record's word statistics, with the shape [record, byte].

    The digests need no salt, because they cover the answers of models that were tuned privately.
    """
    rows = zip(statistics.values.astype("<f4"), statistics.queried_words.astype("<i8"), strict=True)
    digests = [hashlib.sha256(values.tobytes() + word.tobytes()).digest() for values, word in rows]
    return np.frombuffer(b"".join(digests), np.uint8).reshape(len(digests), -1)


@serialized_keys(
    cohort_ids="cohort_ids", tracings="tracings", pool_sizes="pool_sizes", cohorts="cohorts",
    indices="places", units="units", labels="labels", is_control="is_control",
    lineup_status="standing", is_erased="is_erased", is_missing="is_gone",
)  # fmt: skip
@dataclass(frozen=True)
class PoolMetadata:
    """The identity and role of the pool's records. Each array has one value per record."""

    cohort_ids: list[str]
    tracings: list[Tracing]  # for each cohort
    pool_sizes: list[int]  # likewise
    cohorts: Ints  # indices into `cohort_ids`
    indices: Ints  # indices into the cohort's own pool
    units: Ints
    labels: Labels
    is_control: Bools
    lineup_status: Ints
    is_missing: Bools  # deleted, changed or erased before the fingerprint was built
    is_erased: Bools | None = None  # a subset of `is_missing`

    def get_omission_rates(self) -> Floats:
        """Return each record's probability of being omitted from a recipient's copy."""
        rates = np.zeros(len(self.cohorts))
        for index, tracing in enumerate(self.tracings):
            is_in_cohort = self.cohorts == index
            is_lined_up = self.lineup_status[is_in_cohort] == LINED_UP
            rates[is_in_cohort] = tracing.get_omission_rates(is_lined_up)
        return rates

    def get_candidate_mask(self) -> Bools:
        """Return whether each record could have been withheld, as a control or from a copy."""
        return self.get_omission_rates() > 0

    def gather_flags(self, cohort_flags: Sequence[Bools]) -> Bools:
        """Return a flag for each pool record, given one array over each cohort's own pool."""
        offsets = np.cumsum([0, *self.pool_sizes])
        return np.asarray(np.concatenate(cohort_flags)[offsets[self.cohorts] + self.indices])
