"""This module stores the plan of an upload.

It uses optimistic concurrency control, so that concurrent uploads agree on every record's role.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import pyarrow as pa

from mefa.v1 import datasets_pb2 as pb
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server.datasets.cohorts import Ranker, require_ranking
from mefa_server.datasets.files import StoredPhotos, save_photos
from mefa_server.datasets.planning import ExistingDataset, Redraw, UploadPlan, VersionPlanner
from mefa_server.datasets.resources import CatalogSnapshot, inherit_usage
from mefa_server.datasets.versions import VersionPlan
from mefa_server.formats import archive
from mefa_server.formats.cohorts import Cohort
from mefa_server.formats.datasets import Upload
from mefa_server.jobs import lifecycle
from mefa_server.storage.catalogue import Catalogue, IdempotencyKey
from mefa_server.storage.store import Store


@dataclass(frozen=True, kw_only=True)
class VersionTransaction:
    """The planning and commit of one upload.

    Attributes:
        store: The store to write to.
        tenant: The tenant that owns the upload.
        dataset_id: The id to use if the upload becomes a new dataset. The caller must have staged
            the directory of that name.
        table: The uploaded table.
        upload: The owner's options for it.
        key: The key by which a retry of the request finds the new dataset.
        transaction: Opens the write transaction.
        prepare_version: Runs before a new version is committed, to store its table or to check its
            controls.
        on_commit: Runs within the transaction, with the resulting dataset.
    """

    store: Store
    tenant: str
    dataset_id: str
    table: pa.Table
    upload: Upload
    key: IdempotencyKey | None = None
    transaction: Callable[[], AbstractContextManager[Catalogue]]
    prepare_version: Callable[[VersionPlan], None]
    on_commit: Callable[[Catalogue, pb.Dataset], None] = lambda catalogue, dataset: None
    ranker: Ranker = require_ranking

    def run(self) -> pb.Dataset:
        """Plan and commit the upload, and return the resulting dataset.

        Planning runs outside any transaction, and is repeated if the tenant's cohorts change before
        the commit.
        """
        planner = VersionPlanner(self.dataset_id, self.ranker)
        while True:
            snapshot = CatalogSnapshot.load(self.store, self.tenant)
            try:
                plan = planner.plan_version(snapshot, self.table, self.upload)
            except Exception:
                with self.store.read(self.tenant) as catalogue:
                    if snapshot.is_current(catalogue):
                        raise
                continue
            if isinstance(plan, VersionPlan):
                self.prepare_version(plan)
            if dataset := self._try_commit(snapshot, plan):
                return dataset

    def _try_commit(self, snapshot: CatalogSnapshot, plan: UploadPlan) -> pb.Dataset | None:
        """Commit `plan` and return its dataset, or return None if `snapshot` is stale."""
        version = plan.version if isinstance(plan, Redraw) else plan
        staging = (
            stage_version_files(self.store, version)
            if isinstance(version, VersionPlan)
            else nullcontext()
        )
        with staging, self.transaction() as catalogue:
            catalogue.lock_tenant()
            if not snapshot.is_current(catalogue):
                return None
            match plan:
                case ExistingDataset():
                    dataset = self._add_name_and_sources(catalogue, plan)
                case Redraw():
                    dataset = _store_redraw(catalogue, snapshot, plan)
                case VersionPlan():
                    dataset = store_cohorts(catalogue, snapshot, plan)
                    catalogue.add(dataset, request=self.key)
            self.on_commit(catalogue, dataset)
        if isinstance(plan, Redraw):
            self.store.try_sweep()
        return dataset

    def _add_name_and_sources(self, catalogue: Catalogue, existing: ExistingDataset) -> pb.Dataset:
        dataset = catalogue.get(pb.Dataset, existing.dataset.id, lock=True)
        name = self.upload.name or self.upload.file_name
        if not dataset.name:
            dataset.name = name
        elif name and name not in (dataset.name, *dataset.other_names):
            dataset.other_names.append(name)
        sources = map(pb.SourceFile.FromString, self.upload.sources)
        dataset.sources.extend(source for source in sources if source not in dataset.sources)
        catalogue.update(dataset)
        dataset.notes.extend(existing.notes)
        return dataset


@contextmanager
def stage_version_files(store: Store, version: VersionPlan) -> Iterator[None]:
    """Write the files of `version`.

    The files of new cohorts and layers are removed again unless `store_cohorts` is called within
    the context.
    """
    with store.stage_directories(
        *{directory for directory, _ in version.files} - {version.dataset.id}
    ):
        for (directory, name), contents in version.files.items():
            with store.files.open_for_writing(directory, name) as file:
                if isinstance(contents, bytes):
                    file.write(contents)
                else:
                    archive.write(contents, file)
        for layer_id, digests in version.photo_digests.items():
            photos = StoredPhotos(store.files, [version.dataset.id])
            save_photos(
                store.files, layer_id, photos.sort_by_location(digests), photos.read_sequentially
            )
        yield


def store_cohorts(
    catalogue: Catalogue, snapshot: CatalogSnapshot, version: VersionPlan
) -> pb.Dataset:
    """Store the cohorts and layers of `version`, which was planned from `snapshot`.

    Returns:
        A copy of the version's dataset with the usage of its cohorts, for the caller to store.
    """
    cohorts = list(version.changed_cohorts)
    for cohort in cohorts:
        catalogue.update(cohort)
    # `Catalogue.add` sets the `create_time` of its argument, so it is given copies.
    if version.new_cohort:
        catalogue.add(copy.copy(version.new_cohort))
        cohorts.append(version.new_cohort)
    for layer in version.layers:
        catalogue.add(copy.copy(layer), parent_id=layer.cohort_id)
    dataset = copy.deepcopy(version.dataset)
    inherit_usage(catalogue, dataset, snapshot.replace_cohorts(cohorts).cohorts.values())
    return dataset


def _store_redraw(catalogue: Catalogue, snapshot: CatalogSnapshot, redraw: Redraw) -> pb.Dataset:
    """Update a redrawn dataset, cancel its jobs, and delete its fingerprints and old cohort."""
    snapshot = snapshot.exclude_resources([redraw.old_cohort_id])
    dataset = store_cohorts(catalogue, snapshot, redraw.version)
    lifecycle.cancel_dataset_jobs(catalogue, dataset.id)
    catalogue.update(dataset)
    for fingerprint in catalogue.list_resources(Fingerprint):
        if fingerprint.dataset_id == dataset.id:
            catalogue.delete(Fingerprint, fingerprint.id)
    catalogue.delete(Cohort, redraw.old_cohort_id)
    return dataset
