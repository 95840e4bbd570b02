"""Audits innocent models that apply a label-blind policy to the members or to the controls."""

import io
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.ensemble import RandomForestClassifier

import mefa
from benchmarks import fine_tuned, regressors, suspects
from benchmarks.cache import cached
from benchmarks.pretrained import to_upload
from benchmarks.public_data import Records
from benchmarks.tables import format_table, publish_results
from benchmarks.zoo_splits import load_split
from mefa.v1.authentication_pb2 import Audit
from mefa_server.fingerprints import loading
from mefa_server.storage.credentials import DEFAULT_TENANT
from mefa_server.storage.store import Store, StoreLocation
from mefa_server.tasks import create_labelled_task
from tests.support import policies

SEED = 0
DATA = {
    "adult": ("Adult", 4_000),
    "bank": ("Bank", 4_000),
    "letter": ("Letter", 4_000),
    "california": ("California housing", 4_000),
    "diamonds": ("Diamonds", 4_000),
    "ag_news": ("AG News", 2_000),
    "flowers": ("Flowers", 800),
}
FALLBACK, WEAKER_ON_CONTROLS = "A fallback model, members", "A weaker model, controls"
_CONTROL_SHARE = 0.25
_WEAK_SHARE = 0.05  # of the innocent model's records, which the weaker model trains on


def _describe_photos(photos: Any) -> Any:
    """Return a 6 × 6 thumbnail and a colour histogram of each photo."""
    images = [Image.open(io.BytesIO(each)).convert("RGB") for each in photos]
    histograms = [np.reshape(each.resize((32, 32)).histogram(), (24, -1)).sum(1) for each in images]
    thumbnails = [np.asarray(each.resize((6, 6))).ravel() for each in images]
    return np.hstack([np.array(histograms), np.array(thumbnails)])


def _predict(data: str, records: Records, queries: Any, is_regression: bool) -> list[Any]:
    """Return the predictions of each kind of innocent model, as [record, output]."""
    if data == "ag_news":
        return [fine_tuned.predict_with_tfidf(records, queries, SEED)]
    if data == "flowers":
        model = RandomForestClassifier(random_state=SEED).fit(
            _describe_photos(records.x), records.y
        )
        return [model.predict_proba(_describe_photos(queries))]
    if is_regression:
        names = "Forest, 40 trees", "Histogram boosting"
        return [regressors.train(name, records, SEED)(queries)[:, None] for name in names]
    kinds = "Forest, 70 trees", "XGBoost, 60 × depth 5", "LR, L2, C=0.5"
    return [suspects.train(name, records, SEED)(queries) for name in kinds]


def _build_fingerprint(data: str) -> tuple[loading.LoadedFingerprint, Any]:
    """Return a default fingerprint from a real server, and its pool as a suspect gets it."""
    owned = load_split(data, SEED).take(slice(DATA[data][1]))
    with tempfile.TemporaryDirectory() as directory:
        with mefa.Client.local(store_path := Path(directory, "store")) as client:
            is_table = hasattr(owned.x, "columns")
            owner_data = (
                owned.x.assign(label=owned.y)
                if is_table
                else to_upload(owned, Path(directory, "x"))
            )
            dataset = client.seal(owner_data, label="label", withhold=_CONTROL_SHARE)
            fingerprint = client.fingerprint(dataset)
        with closing(Store(StoreLocation(store_path))) as store:
            loaded = loading.load_fingerprint(store, DEFAULT_TENANT, fingerprint.id)
            if is_table:
                return loaded, loaded.features.to_pandas()
            cells = loaded.features[0].to_pylist()
            return loaded, [
                loaded.photos.read(c) if dataset.message.has_photos else c for c in cells
            ]


@cached
def count_convictions(data: str) -> tuple[Counter[str], Counter[str]]:
    """Return the convictions and the audits, by kind of policy and the records that it is for."""
    (loaded, queries), rng = _build_fingerprint(data), np.random.default_rng(SEED)
    schema, labels, size = loaded.fingerprint.schema, loaded.pool_metadata.labels, DATA[data][1]
    sequential_test: Any = loaded.sequential_tests.get_test(Audit())
    control_count = round(_CONTROL_SHARE * len(labels))
    simulator = policies.Simulator(
        create_labelled_task(schema), sequential_test.scorer, control_count
    )
    others, class_count = load_split(data, SEED).take(slice(size, 2 * size)), len(schema.classes)
    honest_models = _predict(data, others, queries, not class_count)
    small_sample = others.take(slice(max(round(_WEAK_SHARE * size), 20 * class_count)))
    weak_models = _predict(data, small_sample, queries, not class_count)
    forms = ["numbers", "labels", "score"][: 3 if class_count == 2 else 2 if class_count else 1]
    build = policies.build_class_policies if class_count else policies.build_regression_policies
    convictions, audits = Counter[str](), Counter[str]()
    for honest, weak in zip(honest_models, weak_models, strict=True):
        cases = [(FALLBACK, weak, policies.MEMBERS), (WEAKER_ON_CONTROLS, weak, policies.CONTROLS)]
        for number, (kind, changed) in enumerate(build(honest, labels, rng)):
            share = policies.PARTIAL_LISTS[number % len(policies.PARTIAL_LISTS)]
            cases.append((f"{kind}, members", changed, policies.MEMBERS))
            cases.append((f"{kind}, controls", changed, policies.CONTROLS))
            cases.append(("Each of these, part of the release", changed, share))
        for title, changed, share in cases:
            for form in forms:
                convictions[title] += simulator.convicts_policy(honest, changed, share, form, rng)
                audits[title] += 1
    return convictions, audits


def main() -> None:
    columns = [count_convictions(data) for data in DATA]

    def format_row(title: str, kinds: list[str]) -> list[str]:
        counts = np.array([[sum(each[k] for k in kinds) for each in column] for column in columns])
        return [title, *(f"{a} of {b:,}" for a, b in [*counts, counts.sum(axis=0)])]

    blind = sorted(set(columns[0][1]) - {WEAKER_ON_CONTROLS})
    rows = [format_row(kind, [kind]) for kind in blind]
    rows.append(format_row("**All label-blind policies**", blind))
    rows.append(format_row(WEAKER_ON_CONTROLS, [WEAKER_ON_CONTROLS]))
    publish_results(
        "label-blind", format_table(["Policy", *(title for title, _ in DATA.values()), "All"], rows)
    )


if __name__ == "__main__":
    main()
