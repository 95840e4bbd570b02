"""Audits and traces text and photo classifiers through the SDK and a real server."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import mefa
from benchmarks.cache import cached, get_client, open_temporary_client
from benchmarks.pretrained_splits import (
    OWNED,
    SUSPECTS,
    compute_answers,
    count_members,
    get_owner_slice,
)
from benchmarks.public_data import Records
from benchmarks.tables import format_count, format_table, publish_results
from benchmarks.welch import count_welch_queries
from benchmarks.zoo import count_queries_to_verdict, run_audit
from benchmarks.zoo_splits import load_split
from mefa._common.photos import decode_pixels

SEED = 0
DATA = {"ag_news": "AG News", "banking77": "Banking77", "flowers": "Flowers"}
TRACED = {"ag_news": "TF-IDF and LR", "flowers": "A linear head on ResNet-50"}
_RECIPIENTS = [f"licensee-{number}" for number in range(10)]


def to_upload(records: Records, directory: Path) -> Any:
    """A table of texts, or `directory` with the photos in it by class."""
    if isinstance(records.x[0], str):
        return pd.DataFrame({"text": records.x, "label": records.y})
    for contents, label in zip(*records.pair, strict=True):
        (directory / label).mkdir(parents=True, exist_ok=True)
        (directory / label / f"{hashlib.sha256(contents).hexdigest()}.jpg").write_bytes(contents)
    return directory


def _create_replayer(data: str) -> Callable[[Any], Callable[[Any], Any]]:
    """Return a function that turns stored answers into a suspect that replays them."""

    def compute_key(record: Any) -> Any:
        return record if isinstance(record, str) else hashlib.sha256(record.tobytes()).digest()

    owner_records = load_split(data, SEED).x[: 2 * OWNED[data]]
    decoded = (each if isinstance(each, str) else decode_pixels(each) for each in owner_records)
    indices = {compute_key(each): index for index, each in enumerate(decoded)}

    def get_records(queries: Any) -> Any:
        return queries["text"] if isinstance(queries, pd.DataFrame) else queries

    return lambda stored_answers: (
        lambda queries: stored_answers[
            [indices[compute_key(each)] for each in get_records(queries)]
        ]
    )


@cached
def get_fingerprint_id(data: str, guilty: bool) -> str:
    owner_records = load_split(data, SEED).take(get_owner_slice(data, SEED, robbed=guilty))
    owner, count = get_client(f"{data}-{guilty}"), count_members(len(owner_records))
    with tempfile.TemporaryDirectory() as directory:
        members, controls = (
            to_upload(owner_records.take(part), Path(directory, str(part.start)))
            for part in (slice(0, count), slice(count, None))
        )
        dataset = owner.register(members, controls=controls, label="label", random_split=True)
    return owner.fingerprint(dataset).id


@cached
def audit_suspect(data: str, name: str, guilty: bool) -> tuple[float, str]:
    suspect = _create_replayer(data)(compute_answers(data, SEED, name))
    result, stopped = run_audit(
        get_client(f"{data}-{guilty}"), get_fingerprint_id(data, guilty), suspect
    )
    return count_queries_to_verdict(result), f"{result.verdict.name}{', with no probes' * stopped}"  # type: ignore[union-attr]


def _build_row(data: str, name: str) -> list[str]:
    stored_answers = compute_answers(data, SEED, name)[: OWNED[data]]
    is_control = np.arange(OWNED[data]) >= count_members(OWNED[data])
    y = np.unique(load_split(data, SEED).y[: OWNED[data]], return_inverse=True)[1]
    is_correct, true = stored_answers.argmax(axis=1) == y, stored_answers[np.arange(len(y)), y]
    return [
        DATA[data],
        name,
        f"{is_correct[~is_control].mean():.3f} / {is_correct[is_control].mean():.3f}",
        format_count(audit_suspect(data, name, True)[0]),
        format_count(
            count_welch_queries(np.log(true + 1e-12), is_control, np.random.default_rng(SEED))
        ),
        audit_suspect(data, name, False)[1],
    ]


@cached
def trace_suspect(data: str) -> list[str]:
    owner_records = load_split(data, SEED).take(slice(OWNED[data]))
    with open_temporary_client() as owner, tempfile.TemporaryDirectory() as directory:
        dataset = owner.seal(to_upload(owner_records, Path(directory, "original")), label="label")
        copies = [_release_copy(dataset, name, Path(directory, name), data) for name in _RECIPIENTS]
        suspect = _create_replayer(data)(
            SUSPECTS[data][TRACED[data]](copies[0], owner_records.x, SEED)
        )
        result = owner.trace(owner.fingerprint(dataset), suspect, max_queries=OWNED[data])
    named = {each.name: each.queries for each in result.message.result.recipients}
    return [
        DATA[data],
        TRACED[data],
        format_count(named.pop(_RECIPIENTS[0], None)),
        str(len(named)),
    ]


def _release_copy(dataset: mefa.Dataset, recipient: str, directory: Path, data: str) -> Records:
    if data != "flowers":
        frame = dataset.release(recipient=recipient)
        return Records(frame["text"].to_numpy(object), np.array(frame["label"].tolist()))
    paths = sorted(dataset.save_release(directory, recipient=recipient).glob("*/*"))
    contents = np.array([path.read_bytes() for path in paths], object)
    return Records(contents, np.array([path.parent.name for path in paths]))


def main() -> None:
    header = [
        "Data",
        "Suspect",
        "Accuracy, members / controls",
        "Queries",
        "Welch test",
        "For the second owner",
    ]
    publish_results(
        "pretrained",
        format_table(header, [_build_row(d, name) for d in DATA for name in SUSPECTS[d]]),
    )
    header = ["Data", "Suspect", "Queries to name the right one of ten", "Others named"]
    publish_results("pretrained-tracing", format_table(header, map(trace_suspect, TRACED)))


if __name__ == "__main__":
    main()
