"""This module draws a cohort's roles, and decides whether a version can query a cohort."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mefa.v1 import datasets_pb2 as pb
from mefa_server import limits
from mefa_server.data.coded_table import MISSING_CODE, find_first_rows
from mefa_server.data.table import NO_LABEL, Table
from mefa_server.datasets.linking import UNMATCHED, RecordLinks
from mefa_server.errors import InvalidInputError
from mefa_server.formats.cohorts import LINED_UP, NOT_IN_LINEUP, Cohort, Roles
from mefa_server.formats.datasets import ABSENT, PRESENT, REMOVED_BEFORE_DISCLOSURE, Upload
from mefa_server.stats.arrays import Bools, Ints, draw_pool_rows, sample_one_per_unit
from mefa_server.stats.lineup import draw_lineup
from mefa_server.storage.catalogue import generate_id

_DEFAULT_CONTROL_SHARE = 0.1
# Beyond this count, more controls hardly increase the power of the test.
_MAX_DEFAULT_CONTROLS = 2_000
_DEFAULT_TARGETED_SHARE = 0.03
# A targeted cohort's controls are a third of its candidates. A copy also omits a quarter of the
# other candidates, which are half as many rows again.
CANDIDATES_PER_CONTROL = 3
_TARGETED_OMISSION_RATE = 0.25
_CANDIDATES_PER_PROBE = 4
_SECRET_BYTES = 32
# Roles come from a secure generator, so that no published value can predict them.
_system_random = secrets.SystemRandom()

# A unit with a larger share of the rows is never withheld, because the release would not be
# representative without it.
_MAX_UNIT_SHARE = 0.05

_MIN_PRESENT_RECORDS = 20  # Fewer records are not enough for one look.
# Once this share of the excused records is back, none of them is excused any more.
_MAX_REINSERTED_FRACTION = 0.1
# Missing records count against a conviction. From about a third of a cohort, they outweigh the
# remaining records.
_MAX_MISSING_SHARE = 0.25
_FALLBACK_MAX_MISSING_SHARE = 0.5


@dataclass(frozen=True)
class NewRows:
    """The rows of a new cohort. Each array has one element per row."""

    records: Ints
    units: Ints
    is_eligible: Bools  # Whether the row may be a control, and may be queried.
    # Whether the owner's split or another cohort already withholds the row.
    is_withheld: Bools


@dataclass(frozen=True)
class Ranking:
    """The pool of a targeted cohort, as indices into its new rows. Each unit has at most one row.

    Attributes:
        probes: Records that any working model predicts well.
        records: All the others: the most exposed first, with easy records mixed in.
    """

    probes: Ints
    records: Ints


# Ranks the new rows, given the table and their indices in it. No role has been drawn for them yet.
type Ranker = Callable[[Table, Ints, NewRows], Ranking]


class RankingRequiredError(Exception):
    """The upload has new records to rank, which only a job can do."""


def require_ranking(table: Table, rows: Ints, new_rows: NewRows) -> Ranking:
    """Act as the `Ranker` of a process that trains no models."""
    raise RankingRequiredError


@dataclass(frozen=True)
class CohortDraw:
    """The result of drawing a cohort."""

    roles: Roles
    pool_rows: Ints  # Indices into the new rows.
    is_withheld: Bools  # One element per new row.
    unit_count: int  # The number of units that could have been controls.
    control_count: int


@dataclass(frozen=True, kw_only=True)
class NewCohort:
    """A cohort that a version creates for those of its rows that belong to none.

    Attributes:
        cohort: The catalogue entry, still without its holders and its commitment to `roles`.
        roles: The roles, pool and line-up.
        rows: The indices of the cohort's rows in the table.
        records: The record number of each of `rows`.
        units: The unit number of each of `rows`.
        is_withheld: Whether each of `rows` is a control.
        pool_rows: The index in the table of each pool record.
        rows_to_check: The rows on which the owner's own controls must be checked, if any.
    """

    cohort: Cohort
    roles: Roles
    rows: Ints
    records: Ints
    units: Ints
    is_withheld: Bools
    pool_rows: Ints
    rows_to_check: Ints | None = None


def create_cohort(
    table: Table, links: RecordLinks, upload: Upload, rival_ids: Sequence[str], ranker: Ranker
) -> NewCohort | None:
    """Draw a cohort of the rows that belong to none, or return None if there is no such row.

    Args:
        table: The uploaded table.
        links: The links from its rows to stored records.
        upload: The owner's options, including the owner's own split when registering.
        rival_ids: The cohorts that the new one supersedes.
        ranker: The function that ranks the rows, if `upload.targeted`.

    Raises:
        InvalidInputError: If there are too few members or controls, or the split divides a group.
    """
    if not len(rows := np.flatnonzero(links.cohort_indices == UNMATCHED)):
        return None
    is_sealing = upload.is_control is None
    new_rows = _build_new_rows(table, links, rows, upload)
    is_increment = len(rows) < links.table.size and bool(links.is_withheld.any())
    is_targeted = bool(is_sealing and upload.targeted and new_rows.is_eligible.any())
    if is_targeted:
        unit_count = len(np.unique(new_rows.units[new_rows.is_eligible]))
        share = get_targeted_share(unit_count, upload.share)
        if len(rows) == links.table.size:  # This is checked before any model is trained.
            _check_cohort_size(unit_count, count_units_to_withhold(unit_count, share), upload)
        count = (_draw_control_count if is_increment else count_units_to_withhold)(
            unit_count, share
        )
        draw = draw_targeted_cohort(new_rows, ranker(table, rows, new_rows), count, unit_count)
    else:
        draw = draw_cohort(new_rows, upload.share if is_sealing else 0, is_increment=is_increment)
        if len(rows) == links.table.size:
            _check_cohort_size(draw.unit_count, draw.control_count, upload)
    basis, rows_to_check = upload.basis, None
    smaller_side_count = min(draw.control_count, draw.unit_count - draw.control_count)
    if not is_sealing and smaller_side_count < limits.MIN_CONTROLS:
        # The controls are too few to check, so they keep their roles and are never queried.
        new_rows = replace(new_rows, is_eligible=new_rows.is_eligible & ~new_rows.is_withheld)
        draw, basis = draw_cohort(new_rows, 0), pb.BASIS_NO_CONTROLS
    elif not is_sealing:
        # The checks need duplicate rows in order to detect them, but would report a group's rows as
        # drift.
        rows_to_check = rows[draw.pool_rows] if upload.group else rows[new_rows.is_eligible]
    cohort = Cohort(
        id=generate_id(Cohort),
        basis=basis,
        records=int(new_rows.records.max()) + 1,
        eligible_unit_count=draw.unit_count,
        controls=draw.control_count,
        share=upload.share,
        group=upload.group,
        checked_label=table.label,
        rivals=list(rival_ids),
        is_targeted=is_targeted,
    )
    return NewCohort(
        cohort=cohort,
        roles=draw.roles,
        rows=rows,
        records=new_rows.records,
        units=new_rows.units,
        is_withheld=draw.is_withheld,
        pool_rows=rows[draw.pool_rows],
        rows_to_check=rows_to_check,
    )


def _build_new_rows(table: Table, links: RecordLinks, rows: Ints, upload: Upload) -> NewRows:
    """Number the records and units of `rows`, and find those whose role is already determined."""
    coded = links.table
    identities = coded.group_rows([upload.key] if upload.key else links.identifying_columns)
    records = units = renumber_consecutively(identities.group_ids[rows])
    if upload.group:
        groups = coded.group_rows([upload.group])
        has_no_group = coded.columns[upload.group].get_codes(rows) == MISSING_CODE
        group_ids = np.where(has_no_group, len(groups) + records, groups.group_ids[rows])
        first_rows = find_first_rows(records, records.max() + 1)
        units = renumber_consecutively(group_ids[first_rows][records])
    is_foreign_row = np.bincount(units, links.is_foreign_row[rows])[units] > 0
    is_withheld = np.bincount(units, links.is_withheld[rows])[units] > 0
    if upload.is_control is not None:
        is_withheld = np.where(is_foreign_row, is_withheld, upload.is_control[rows])
        if upload.group and (
            split_count := len(np.intersect1d(units[is_withheld], units[~is_withheld]))
        ):
            raise InvalidInputError(
                f"{split_count:,} values of {upload.group!r} are among both the members and the "
                "controls. Split the data by group, or leave `group` out."
            )
    is_eligible = ~is_foreign_row & (np.bincount(units)[units] <= _MAX_UNIT_SHARE * coded.size)
    if table.label:
        is_eligible &= table.y[rows] != NO_LABEL
    return NewRows(records, units, is_eligible, is_withheld)


def _check_cohort_size(unit_count: int, control_count: int, upload: Upload) -> None:
    noun = f"values of {upload.group!r}" if upload.group else "distinct records"
    if upload.basis == pb.BASIS_NO_CONTROLS:
        if unit_count < 2 * limits.MIN_CONTROLS:
            raise InvalidInputError(
                f"A dataset without controls needs at least {2 * limits.MIN_CONTROLS} {noun} to "
                f"query, got {unit_count}."
            )
    elif min(control_count, unit_count - control_count) < limits.MIN_CONTROLS:
        raise InvalidInputError(
            f"Of {unit_count:,} {noun}, {control_count:,} would be controls. The members and the "
            f"controls each need at least {limits.MIN_CONTROLS}, and rows that share a role count "
            "once."
        )


def renumber_consecutively(ids: Ints) -> Ints:
    """Map the distinct values of `ids` to consecutive integers from 0."""
    is_used: Bools = np.bincount(ids) > 0
    return np.asarray((is_used.cumsum(dtype=np.int32) - 1)[ids])


def count_units_to_withhold(unit_count: int, share: float | None) -> int:
    """Return how many units to withhold: `share` of them, or the default, but at most half."""
    return min(round(_get_target_count(unit_count, share)), unit_count // 2)


def get_targeted_share(unit_count: int, share: float | None) -> float:
    """Return the share of a targeted cohort's units to withhold, if `share` is requested."""
    return min(share or _DEFAULT_TARGETED_SHARE, _MAX_DEFAULT_CONTROLS / unit_count)


def could_have_share(cohort: Cohort, share: float | None) -> bool:
    """Return whether a request to withhold `share` can give the number of controls in `cohort`."""
    control_count, unit_count = cohort.controls, cohort.eligible_unit_count
    share = get_targeted_share(unit_count, share) if cohort.is_targeted else share
    if (target_count := _get_target_count(unit_count, share)) >= limits.MIN_CONTROLS:
        return control_count == count_units_to_withhold(unit_count, share)
    return control_count in (
        min(round_count(target_count), unit_count // 2) for round_count in (math.floor, math.ceil)
    )


def _get_target_count(unit_count: int, share: float | None) -> float:
    return (
        min(_DEFAULT_CONTROL_SHARE * unit_count, _MAX_DEFAULT_CONTROLS)
        if share is None
        else share * unit_count
    )


def _draw_control_count(unit_count: int, share: float | None) -> int:
    """Round a small count at random, so that many small cohorts add up to `share` on average."""
    if (target_count := _get_target_count(unit_count, share)) >= limits.MIN_CONTROLS:
        return count_units_to_withhold(unit_count, share)
    return min(math.floor(target_count + _system_random.random()), unit_count // 2)


def draw_cohort(
    new_rows: NewRows, share: float | None, *, is_increment: bool = False
) -> CohortDraw:
    """Withhold `share` of the eligible units, with every subset of that size equally likely.

    The count is randomized only if `is_increment`. Any other upload can be rejected for its count,
    and that decision must not depend on chance.
    """
    rng = np.random.default_rng(_system_random.getrandbits(128))
    is_representative = sample_one_per_unit(new_rows.units, new_rows.is_eligible, rng)
    candidates = new_rows.units[is_representative]
    count = (_draw_control_count if is_increment else count_units_to_withhold)(
        len(candidates), share
    )
    chosen = _system_random.sample(range(len(candidates)), count)
    is_withheld = new_rows.is_withheld | np.isin(new_rows.units, candidates[chosen])
    pool_rows = draw_pool_rows(is_representative, is_withheld, rng)
    lineup_status = draw_lineup_status(is_withheld[pool_rows], rng)
    roles = _build_roles(new_rows, is_withheld, pool_rows, lineup_status)
    control_count = int(np.count_nonzero(is_withheld & is_representative))
    return CohortDraw(roles, pool_rows, is_withheld, len(candidates), control_count)


def draw_targeted_cohort(
    new_rows: NewRows, ranking: Ranking, control_count: int, unit_count: int
) -> CohortDraw:
    """Withhold `control_count` of the first records of `ranking`, which become the line-up.

    Every subset of that size is equally likely, as in `draw_cohort`, so the test is still exact.
    """
    rng = np.random.default_rng(_system_random.getrandbits(128))
    candidate_count = CANDIDATES_PER_CONTROL * control_count
    probes, spare_probes = np.split(ranking.probes, [candidate_count // _CANDIDATES_PER_PROBE])
    ranked = np.concatenate([probes, ranking.records, spare_probes])
    candidates, pool_rows = ranked[:candidate_count], rng.permutation(ranked)
    controls = candidates[_system_random.sample(range(len(candidates)), control_count)]
    is_withheld = new_rows.is_withheld | np.isin(new_rows.units, new_rows.units[controls])
    lineup_status = np.where(np.isin(pool_rows, candidates), LINED_UP, NOT_IN_LINEUP)
    roles = _build_roles(new_rows, is_withheld, pool_rows, lineup_status.astype(np.int8))
    roles = replace(roles, lineup_omission_rate=_TARGETED_OMISSION_RATE)
    return CohortDraw(roles, pool_rows, is_withheld, unit_count, control_count)


def _build_roles(
    new_rows: NewRows, is_withheld: Bools, pool_rows: Ints, lineup_status: Ints
) -> Roles:
    return Roles(
        secrets.token_bytes(_SECRET_BYTES),
        # An owner's split can put identical rows on both sides. Such a unit counts as shared.
        np.bincount(new_rows.units, ~is_withheld) == 0,
        new_rows.records[pool_rows],
        new_rows.units[pool_rows],
        is_withheld[pool_rows],
        lineup_status,
    )


def draw_lineup_status(is_control: Bools, rng: np.random.Generator) -> Ints:
    """Draw the line-up, and return `LINED_UP` or `NOT_IN_LINEUP` for each pool record."""
    lineup_status = np.full(len(is_control), NOT_IN_LINEUP, np.int8)
    lineup_status[draw_lineup(np.flatnonzero(~is_control), np.flatnonzero(is_control), rng)] = (
        LINED_UP
    )
    return lineup_status


def compute_presence(cohort: Cohort, is_in_version: Bools, previous_presence: Ints | None) -> Ints:
    """Return `PRESENT`, `ABSENT` or `REMOVED_BEFORE_DISCLOSURE` for each pool record of `cohort`.

    The records that `previous_presence` excuses stay excused as a set, or not at all.
    """
    if cohort.has_undisclosed_roles:
        return np.where(is_in_version, PRESENT, REMOVED_BEFORE_DISCLOSURE).astype(np.int8)
    presence = np.where(is_in_version, PRESENT, ABSENT).astype(np.int8)
    if (
        previous_presence is not None
        and (was_excused := previous_presence == REMOVED_BEFORE_DISCLOSURE).any()
        and is_in_version[was_excused].mean() < _MAX_REINSERTED_FRACTION
    ):
        presence[was_excused] = REMOVED_BEFORE_DISCLOSURE
    return presence


def find_usable_cohorts(presence_by_cohort: dict[str, tuple[Roles, Ints]]) -> list[str]:
    """Return the ids of the cohorts that have enough records present to be queried."""
    return [
        cohort_id
        for cohort_id, (_, presence) in presence_by_cohort.items()
        if np.count_nonzero(presence == PRESENT)
        >= max(min(_MIN_PRESENT_RECORDS, len(presence) / 2), 1)
    ]


def find_queryable_cohorts(presence_by_cohort: dict[str, tuple[Roles, Ints]]) -> list[str]:
    """Return the ids of the usable cohorts whose missing records would not outweigh the rest."""
    missing_shares = {
        each: _compute_missing_share(*presence_by_cohort[each])
        for each in find_usable_cohorts(presence_by_cohort)
    }
    with_controls = [
        share for each, share in missing_shares.items() if has_controls(*presence_by_cohort[each])
    ]
    is_any_within_limit = (
        min(with_controls or missing_shares.values(), default=1) <= _MAX_MISSING_SHARE
    )
    max_share = _MAX_MISSING_SHARE if is_any_within_limit else _FALLBACK_MAX_MISSING_SHARE
    return [cohort_id for cohort_id, share in missing_shares.items() if share <= max_share]


def find_undersized_cohorts(presence_by_cohort: dict[str, tuple[Roles, Ints]]) -> list[str]:
    """Return the ids of cohorts whose controls are together too few to test.

    They are returned only if they would displace the test of a larger part that has no controls.
    """
    queryable_ids = find_queryable_cohorts(presence_by_cohort)
    small_ids = [
        cohort_id for cohort_id in queryable_ids if has_controls(*presence_by_cohort[cohort_id])
    ]
    if (
        sum(_count_controls(*presence_by_cohort[cohort_id]) for cohort_id in small_ids)
        >= limits.MIN_CONTROLS
    ):
        return []
    other_ids = find_queryable_cohorts(
        {
            cohort_id: part
            for cohort_id, part in presence_by_cohort.items()
            if not has_controls(*part)
        }
    )
    other_count, small_count = (
        sum(np.sum(presence_by_cohort[c][1] == PRESENT) for c in side)
        for side in (other_ids, small_ids)
    )
    return small_ids if other_count > small_count else []


def has_controls(roles: Roles, presence: Ints) -> bool:
    """Return whether the line-up has any control that is not excused."""
    return _count_controls(roles, presence) > 0


def _count_controls(roles: Roles, presence: Ints) -> int:
    return int(
        np.sum(
            roles.pool_controls
            & (roles.lineup_status == LINED_UP)
            & (presence != REMOVED_BEFORE_DISCLOSURE)
        )
    )


def _compute_missing_share(roles: Roles, presence: Ints) -> float:
    """Return the missing share of the line-up's members or of its controls, whichever is larger."""
    is_counted = (roles.lineup_status == LINED_UP) & (presence != REMOVED_BEFORE_DISCLOSURE)
    sides = (presence[is_counted & (roles.pool_controls == role)] for role in (False, True))
    return max((float(np.mean(side == ABSENT)) for side in sides if len(side)), default=0.0)
