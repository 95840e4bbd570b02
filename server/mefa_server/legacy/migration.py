"""Migrates a store of an earlier format, and the audit results in it, to the current format.

A revision of the catalogue (`storage/migrations/`) marks each resource that needs migration with an
attachment. `migrate_store` migrates the resource's files and then deletes the marker, so it can be
interrupted at any point, and two replicas can run it concurrently.
"""

import copy
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mefa.v1 import authentication_pb2, datasets_pb2
from mefa.v1.authentication_pb2 import Audit
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa.v1.jobs_pb2 import JOB_KIND_REGISTRATION, Job
from mefa_server.audits.session import AuditSession
from mefa_server.data.table import Table
from mefa_server.datasets.cohorts import NewCohort, draw_lineup_status
from mefa_server.datasets.files import CohortFiles, DatasetFiles
from mefa_server.datasets.linking import CohortOverlap, link_records
from mefa_server.datasets.planning import find_previous_version
from mefa_server.datasets.resources import (
    CatalogSnapshot,
    deduplicate_names,
    format_dataset_title,
    list_dataset_cohorts,
    mark_cohorts_queried,
)
from mefa_server.datasets.schemas import describe_columns, get_feature_names
from mefa_server.datasets.transaction import stage_version_files, store_cohorts
from mefa_server.datasets.versions import VersionPlan, build_version
from mefa_server.errors import NotFoundError, PreconditionError
from mefa_server.fingerprints import loading
from mefa_server.formats import archive, fingerprints, format_2
from mefa_server.formats import cohorts as stored
from mefa_server.formats.cell_codes import compute_table_codes
from mefa_server.formats.datasets import PENDING_UPLOAD_FILE, Upload
from mefa_server.formats.fingerprints import POOL_METADATA_FILE
from mefa_server.formats.store import FORMAT_3_ATTACHMENT, REQUEST_ATTACHMENT
from mefa_server.models.rival_classes import RivalClasses, find_nearest_rival_classes
from mefa_server.pools.assembly import TrainingExamples, assemble_pool, read_cohort_pools
from mefa_server.pools.masking import describe_masks, mask_rare_values
from mefa_server.stats.arrays import Bools, Ints
from mefa_server.stats.query_order import mix_easy_records
from mefa_server.storage.catalogue import Catalogue, find_attachments, generate_id
from mefa_server.storage.store import Store
from mefa_server.tasks import create_labelled_task, create_task

_POSITIVE_VERDICTS = (authentication_pb2.VERDICT_TRAINED, authentication_pb2.VERDICT_SUSPECTED)
_LEGACY_FORECAST_NOTE = (
    "The families that it says should have been caught were reference models at an alpha of 0.001. "
    "A suspect of such a family with other settings may well not be."
)


def migrate_store(store: Store) -> None:
    """Upgrade the schema and migrate each marked resource. Call only at server startup."""
    store.upgrade()
    steps = {
        format_2.UNMIGRATED_ATTACHMENT: {"job": _migrate_job, "dataset": _migrate_dataset},
        FORMAT_3_ATTACHMENT: {
            "job": _migrate_job,
            "dataset": _repair_dataset,
            "fingerprint": _upgrade_fingerprint,
        },
    }
    for marker, steps_by_kind in steps.items():
        with store.database.read() as connection:
            marked = find_attachments(connection, marker)
        for row in marked:
            with suppress(NotFoundError):  # A replica that finished first may have deleted it.
                steps_by_kind[row.kind](store, row.tenant, row.id)
                with store.write(row.tenant) as catalogue:
                    catalogue.delete_attachment(row.id, marker)
    # The first migration caches fingerprints that the second changes.
    loading.clear_fingerprint_cache()


def _repair_dataset(store: Store, tenant: str, dataset_id: str) -> None:
    """Migrate what a format 2 replica wrote after the store had been migrated to format 3."""
    store.files.remove(dataset_id, PENDING_UPLOAD_FILE)
    dataset = store.get(tenant, datasets_pb2.Dataset, dataset_id)
    if dataset.version and not dataset.commitment_to_all_columns:
        return  # It has no format 2 files, so a format 2 replica could not have used it.
    if dataset.version:
        _merge_late_usage(store, tenant, dataset)
    if not dataset.version or _find_unmigrated_fingerprints(store, tenant, dataset_id):
        _migrate_dataset(store, tenant, dataset_id)


def _find_unmigrated_fingerprints(store: Store, tenant: str, dataset_id: str) -> list[str]:
    with store.read(tenant) as catalogue:
        fingerprints = catalogue.list_resources(Fingerprint, dataset_id=dataset_id)
    return [
        fingerprint.id
        for fingerprint in fingerprints
        if POOL_METADATA_FILE not in store.files.list_names(fingerprint.id)
    ]


def _merge_late_usage(store: Store, tenant: str, dataset: datasets_pb2.Dataset) -> None:
    """Add to the dataset's cohort the recipients and audits that only the dataset records."""
    late_ids = _find_unmigrated_fingerprints(store, tenant, dataset.id)
    with store.write(tenant) as catalogue:
        catalogue.lock_tenant()
        [cohort] = list_dataset_cohorts(catalogue, dataset.id)
        names = deduplicate_names([*cohort.recipients, *dataset.recipients])
        new_names = [name for name in names if name not in cohort.recipients]
        cohort.recipients += new_names
        cohort.spellings += new_names
        cohort.has_exposed_roles |= bool(dataset.shown_members)
        roles = CohortFiles(store.files).load_roles(cohort.id)
        disclosed = catalogue.get_flags(
            dataset.id, format_2.DISCLOSED_ATTACHMENT, len(roles.pool_records)
        )
        catalogue.add_flags(cohort.id, stored.DISCLOSED_ATTACHMENT, disclosed)
        if catalogue.list_attachments(
            dataset.id, format_2.LINEUP_ATTACHMENT
        ) and not np.array_equal(
            roles.lineup_status,
            _load_or_draw_lineup_status(catalogue, dataset.id, roles.pool_controls),
        ):
            # Only the controls are in both line-ups, so a caching suspect could identify them.
            for fingerprint_id in late_ids:
                catalogue.add_attachment(
                    fingerprint_id, format_2.OTHER_LINEUP_ATTACHMENT, b"", replace=True
                )
                cohort.has_exposed_roles |= bool(
                    catalogue.list_resources(Audit, parent_id=fingerprint_id)
                )
        catalogue.update(cohort)
        if dataset.audits:
            mark_cohorts_queried(catalogue, [cohort.id])


def _upgrade_fingerprint(store: Store, tenant: str, fingerprint_id: str) -> None:
    """Mix easy records into a fingerprint's orders, find its rivals and flag changed records.

    Its committed files, its roles and its line-up are not modified.
    """
    fingerprint, read = store.get(tenant, Fingerprint, fingerprint_id), store.files.get
    arrays = archive.load(
        read(fingerprint_id, fingerprints.ARRAYS_FILE), fingerprints.FingerprintArrays
    )
    pool_metadata = archive.load(
        read(fingerprint_id, POOL_METADATA_FILE), fingerprints.PoolMetadata
    )
    if arrays.statistics and arrays.tracing_order:
        strata = create_labelled_task(fingerprint.schema).build_strata(
            arrays.statistics, pool_metadata.labels
        )
        order, tracing_order = (
            mix_easy_records(query_order, strata, pool_metadata.cohorts)
            for query_order in (arrays.order, arrays.tracing_order)
        )
        rivals = _find_rivals(store, tenant, fingerprint)
        contents = archive.dump(fingerprints.UpgradedOrders(order, tracing_order, rivals))
        store.files.put(fingerprint_id, fingerprints.UPGRADED_ORDERS_FILE, contents)
    dataset = store.get(tenant, datasets_pb2.Dataset, fingerprint.dataset_id)
    pools = read_cohort_pools(store, tenant, dataset, create_task(fingerprint.schema))
    is_changed = pool_metadata.gather_flags([pool.is_changed for pool in pools])
    with store.write(tenant) as catalogue:
        catalogue.get(Fingerprint, fingerprint_id, lock=True)
        catalogue.add_flags(fingerprint_id, fingerprints.CHANGED_ATTACHMENT, is_changed)


def _find_rivals(store: Store, tenant: str, fingerprint: Fingerprint) -> RivalClasses | None:
    """Return the nearest rival classes, or None if there are at most two classes.

    The reference models' predictions were not stored, and this server may be unable to train.
    """
    if (class_count := len(fingerprint.schema.classes)) <= 2:
        return None
    loaded = loading.load_fingerprint(store, tenant, fingerprint.id)
    examples = TrainingExamples(
        schema=fingerprint.schema,
        features=loaded.features,
        labels=loaded.pool_metadata.labels,
        read_photo=loaded.photos.read,
    )
    return find_nearest_rival_classes(examples.encoded, examples.labels, class_count)


def _migrate_job(store: Store, tenant: str, job_id: str) -> None:
    """Store the `Upload` of an unfinished registration job, which format 2 did not have."""
    with store.read(tenant) as catalogue:
        job = catalogue.get(Job, job_id)
        [request] = catalogue.list_attachments(job_id, REQUEST_ATTACHMENT)
    if job.kind == JOB_KIND_REGISTRATION and request:
        draft = datasets_pb2.Dataset.FromString(request)
        upload = _build_upload(draft, _load_split(store, draft.id).is_control)
        store.files.put(draft.id, PENDING_UPLOAD_FILE, archive.dump(upload))


def _migrate_dataset(store: Store, tenant: str, dataset_id: str) -> None:
    """Migrate a format 2 dataset, together with its fingerprints and finished audits."""
    while not (dataset := store.get(tenant, datasets_pb2.Dataset, dataset_id)).version:
        _assign_cohort(store, tenant, dataset)
    with store.read(tenant) as catalogue:
        dataset_fingerprints = catalogue.list_resources(Fingerprint, dataset_id=dataset.id)
    # Only a format 2 fingerprint has no commitment.
    fingerprint_ids = [
        fingerprint.id for fingerprint in dataset_fingerprints if not fingerprint.commitment
    ]
    if fingerprint_ids:
        fingerprint_pool = assemble_pool(store, tenant, dataset, create_task(dataset.schema))
        for fingerprint_id in fingerprint_ids:
            if POOL_METADATA_FILE not in store.files.list_names(fingerprint_id):
                fingerprint_pool.save(store.files, fingerprint_id)
        if describe_masks(mask_rare_values(store.files, dataset, fingerprint_pool)):
            with store.write(tenant) as catalogue:
                for fingerprint_id in fingerprint_ids:
                    catalogue.add_attachment(
                        fingerprint_id, format_2.UNMASKED_ATTACHMENT, b"", replace=True
                    )
        _annotate_legacy_results(store, tenant, dataset_id)


def _assign_cohort(store: Store, tenant: str, dataset: datasets_pb2.Dataset) -> None:
    """Create a cohort for a format 2 dataset.

    The dataset gets its own cohort even if an earlier dataset has the same records, because its
    releases must not change.
    """
    snapshot, split = CatalogSnapshot.load(store, tenant), _load_split(store, dataset.id)
    if snapshot.datasets.get(dataset.id, dataset).version:
        return
    unmigrated_ids = {each.id for each in snapshot.datasets.values() if not each.version}
    snapshot = snapshot.exclude_resources(unmigrated_ids)
    arrow, schema = DatasetFiles(store.files, dataset.id).read_columns(), dataset.schema
    upload, coded = _build_upload(dataset, split.is_control), compute_table_codes(arrow)
    links = earlier_links = link_records(
        snapshot, coded, upload, ignored_cohort_ids=snapshot.cohorts
    )
    # If sealing would reject the dataset, it is treated as unrelated to the earlier cohorts.
    with suppress(PreconditionError):
        earlier_links = link_records(snapshot, coded, upload)
    previous, changes = find_previous_version(snapshot, earlier_links, upload)
    dataset.version, dataset.previous_id = (
        (previous.version + 1, previous.id) if previous else (1, "")
    )
    dataset.changes.CopyFrom(changes)
    dataset.columns.extend(describe_columns(arrow))
    rows, records = np.arange(len(arrow)), coded.group_rows(links.identifying_columns).group_ids
    with store.read(tenant) as catalogue:
        lineup_status = _load_or_draw_lineup_status(
            catalogue, dataset.id, split.is_control[split.pool_rows]
        )
        disclosed = catalogue.list_attachments(dataset.id, format_2.DISCLOSED_ATTACHMENT)
    pool = split.pool_rows
    roles = stored.Roles(
        split.secret, split.is_control, records[pool], pool, split.is_control[pool], lineup_status
    )
    cohort = _build_cohort(dataset, split, int(records.max()) + 1)
    overlapping = {each: copy.deepcopy(snapshot.cohorts[each]) for each in earlier_links.overlaps}
    disagreements = {
        each: _compare_cohorts(cohort, overlapping[each], overlap, split.is_control)
        for each, overlap in earlier_links.overlaps.items()
    }
    table = Table(
        arrow, schema.label.name, get_feature_names(schema), [], list(schema.classes), split.labels
    )
    for rival in (overlapping[each] for each in cohort.rivals):
        rival.has_exposed_roles |= dataset.audits > 0
        cohort.has_exposed_roles |= rival.is_queried
    snapshot = snapshot.replace_cohorts(overlapping.values())
    new_cohort = NewCohort(
        cohort=cohort,
        roles=roles,
        rows=rows,
        records=records,
        units=rows,
        is_withheld=split.is_control,
        pool_rows=pool,
    )
    version = build_version(snapshot, dataset, table, links, new_cohort, secret=split.secret)
    assert version.new_cohort
    # Usage is set last, or the cohort's own columns would count as added after the release.
    used_cohort = replace(
        version.new_cohort,
        is_released=True,
        is_queried=dataset.audits > 0,
        recipients=list(dataset.recipients),
    )
    version = replace(version, new_cohort=used_cohort)
    _commit_version(store, tenant, snapshot, version, disclosed, disagreements)


def _commit_version(
    store: Store,
    tenant: str,
    snapshot: CatalogSnapshot,
    version: VersionPlan,
    disclosed: list[bytes],
    disagreements: dict[str, int],
) -> None:
    """Store `version` in one transaction, or do nothing if `snapshot` is out of date."""
    with stage_version_files(store, version), store.write(tenant, is_capped=False) as catalogue:
        catalogue.lock_tenant()
        if not snapshot.is_current(catalogue):
            return
        assert version.new_cohort
        dataset = store_cohorts(catalogue, snapshot, version)
        for flags in disclosed:
            catalogue.add_attachment(version.new_cohort.id, stored.DISCLOSED_ATTACHMENT, flags)
        dataset.disclosed_records = version.dataset.disclosed_records
        for cohort_id, record_count in ((key, n) for key, n in disagreements.items() if n):
            other = catalogue.get(
                datasets_pb2.Dataset,
                snapshot.list_cohort_datasets([cohort_id])[0].id,
                lock=True,
            )
            for annotated, counterpart in ((dataset, other), (other, dataset)):
                annotated.notes.append(
                    f"{record_count:,} of its records have the other role in "
                    f"{format_dataset_title(counterpart)}. If "
                    "releases of both have gone out, each has given away the other's controls. "
                    "Later versions withhold the controls of both."
                )
            catalogue.update(other)
        catalogue.update(dataset)


def _load_split(store: Store, dataset_id: str) -> format_2.Split:
    return archive.load(store.files.get(dataset_id, format_2.SPLIT_FILE), format_2.Split)


def _build_upload(dataset: datasets_pb2.Dataset, is_control: Bools) -> Upload:
    return Upload(
        name=dataset.name,
        label=dataset.schema.label.name,
        exclude=list(dataset.schema.excluded),
        basis=dataset.basis,
        sources=[],
        notes=[],
        is_control=is_control,
    )


def _build_cohort(
    dataset: datasets_pb2.Dataset, split: format_2.Split, record_count: int
) -> stored.Cohort:
    return stored.Cohort(
        id=generate_id(stored.Cohort),
        basis=dataset.basis,
        records=record_count,
        eligible_unit_count=int(np.count_nonzero(split.labels >= 0)),
        controls=dataset.controls,
        checked_label=dataset.schema.label.name,
        spellings=list(dataset.recipients),
        # This applies to all suspects, because the same one may return under another name.
        has_exposed_roles=bool(dataset.shown_members),
    )


def _load_or_draw_lineup_status(catalogue: Catalogue, dataset_id: str, is_control: Bools) -> Ints:
    """Return the line-up that the dataset's first fingerprint drew, or draw one if it has none."""
    for serialized in catalogue.list_attachments(dataset_id, format_2.LINEUP_ATTACHMENT):
        lineup = archive.load(serialized, format_2.Lineup)
        lineup_status = np.full(len(is_control), stored.NOT_IN_LINEUP, np.int8)
        lineup_status[lineup.records], lineup_status[lineup.probes] = (
            stored.LINED_UP,
            stored.PROBE_ONLY,
        )
        return lineup_status
    return draw_lineup_status(is_control, np.random.default_rng())


def _compare_cohorts(
    new_cohort: stored.Cohort,
    stored_cohort: stored.Cohort,
    overlap: CohortOverlap,
    is_control: Bools,
) -> int:
    """Count the records whose roles differ between two cohorts, and mark rival cohorts.

    Two sealed cohorts are independent. Any other pair may have one set of controls in two line-ups,
    so each is added to the other's `rivals`.
    """
    if {new_cohort.basis, stored_cohort.basis} != {datasets_pb2.BASIS_SEALED}:
        new_cohort.rivals.append(stored_cohort.id)
        stored_cohort.rivals.append(new_cohort.id)
    return int(np.count_nonzero(overlap.is_record & (overlap.is_withheld != is_control)))


def _annotate_legacy_results(store: Store, tenant: str, dataset_id: str) -> None:
    """Add a note to each finished version 0.1.0 audit of the dataset whose result needs one."""
    with store.read(tenant) as catalogue:
        audits = [
            each
            for each in catalogue.list_resources(authentication_pb2.Audit)
            if each.dataset_id == dataset_id
        ]
    for audit in audits:
        if audit.rules or audit.unanswered or audit.result.notes:
            continue
        if note := _build_legacy_note(store, tenant, audit):
            with store.write(tenant) as catalogue:
                if catalogue.get(authentication_pb2.Audit, audit.id, lock=True) == audit:
                    audit.result.notes.append(note)
                    catalogue.update(audit)


def _build_legacy_note(store: Store, tenant: str, audit: authentication_pb2.Audit) -> str:
    """Return the note for a version 0.1.0 result, or an empty string if it needs none.

    The result is recomputed by the rules of format 3. Label dependence is not applied, because an
    audit that stopped at its conviction has too few easy records.
    """
    result = audit.result
    if (
        result.verdict not in _POSITIVE_VERDICTS
        or audit.recipients
        or not result.HasField("p_value")
    ):
        return _LEGACY_FORECAST_NOTE if result.detectable else ""
    recomputed = copy.deepcopy(audit)
    recomputed.max_queries = result.queries
    AuditSession(store, tenant, audit.id).response_buffer.recompute_result(
        recomputed, authentication_pb2.RULES_KNOWS_BETTER
    )
    if recomputed.result.verdict == result.verdict:
        return ""
    verdict = authentication_pb2.Verdict.Name(recomputed.result.verdict).removeprefix("VERDICT_")
    outcome = (
        f"{verdict}. {recomputed.result.explanation}"
        if recomputed.HasField("result")
        else "no verdict."
    )
    return f"Version 0.1.0 gave this result. By format 3's rules its answers give {outcome}"
