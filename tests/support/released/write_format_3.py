"""Writes format-3.zip: a store, its releases and its bundles. It needs commit d1e713f.

    PYTHONPATH=RELEASE/client_sdk:RELEASE/server python -m tests.support.released.write_format_3

The archive was written once, by that release, and is never written again.
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

import mefa
from tests.support import language, photo_data
from tests.support.data import make_customers, make_spending
from tests.support.released import suspects
from tests.support.released.suspects import build_memorizer, guesser
from tests.support.servers import run_cli
from tests.support.texts import make_reviews
from tests.support.tiny_models import save_classifier

FAMILIES = ["tree", "lr_l2"]


def _build_versions():
    """Return two versions of a keyed table. The second redacts, deletes and adds records."""
    table = make_customers(1_400, 200).assign(id=[f"C{index:05}" for index in range(1_400)])
    table["email"] = [f"{index}@example.org" for index in range(1_400)]
    second = table[60:].copy()
    second.loc[60:119, "email"] = "redacted"
    return table[:1_200], second


def _store_datasets(client, directory):
    first, second = _build_versions()
    first.to_csv(directory / "keyed 1.csv", index=False)
    second.to_csv(directory / "keyed 2.csv", index=False)
    rng = np.random.default_rng(0)
    visits = make_customers(600, 201).assign(patient=[f"P{n}" for n in rng.integers(200, size=600)])
    shops = make_customers(500, 202).assign(shop=[f"S{n}" for n in rng.integers(150, size=500)])
    holdout = make_customers(400, 206)
    photo_data.write_files(
        directory / "photos", photo_data.make_photos(160, 203, kinds=[("png", "RGB")])
    )
    datasets = {
        "keyed 1": client.seal(
            directory / "keyed 1.csv", label="plan", name="keyed", key="id", withhold=0.25
        )
    }
    datasets["keyed 1"].release(recipient="acme")
    datasets["keyed 1"].release(recipient="bolt")
    for name, data, options in [
        ("keyed 2", directory / "keyed 2.csv", {"name": "keyed"}),
        ("groups", visits, {"label": "plan", "group": "patient", "withhold": 0.25}),
        ("masked", shops, {"label": "plan", "withhold": 0.25}),
        ("regression", make_spending(600, 204), {"label": "spend", "withhold": 0.25}),
        ("text", make_reviews(400, 205), {"label": "mood", "withhold": 0.25}),
        ("photos", directory / "photos", {"withhold": 0.25}),
        ("language", pd.DataFrame({"text": language.make_sentences(240, 3)}), {"withhold": 0.25}),
    ]:
        datasets[name] = client.seal(data, **{"name": name} | options)
    datasets["registered"] = client.register(
        holdout[:300], label="plan", controls=holdout[300:], random_split=True, name="registered"
    )
    return datasets


def _build_fingerprints(client, datasets):
    options = {name: {"families": FAMILIES} for name in datasets}
    options["regression"] = {"families": ["tree", "forest"]}
    options["language"] = {"task": "language"}
    return {name: client.fingerprint(datasets[name], **options[name]) for name in datasets}


def _run_audits(client, datasets, fingerprints, directory):
    for name, dataset in datasets.items():
        dataset.save_release(directory / f"release {name}{'' if name == 'photos' else '.parquet'}")
    datasets["keyed 1"].save_release(directory / "release acme.csv", recipient="acme")
    releases = {name: dataset.release() for name, dataset in datasets.items()}
    keyed, remaining_calls = fingerprints["keyed 1"], iter(range(3))

    def fail_after_three_calls(rows):
        next(remaining_calls)
        return guesser(rows)

    with suppress(mefa.SuspectError):
        client.audit(keyed, fail_after_three_calls, name="guesser", batch_size=30, max_queries=250)
    audits = {
        "unfinished": client.list_audits()[-1],
        "innocent": client.audit(keyed, guesser, max_queries=250),
        "opt-out": client.audit(keyed, suspects.build_opt_out(releases["keyed 1"])),
        "trace": client.trace(
            keyed, build_memorizer(datasets["keyed 1"].release(recipient="acme")), max_queries=2_000
        ),
    }
    thieves = {
        "regression": suspects.build_regressor(releases["regression"]),
        "text": suspects.build_text_classifier(releases["text"]),
        "photos": photo_data.build_photo_memorizer(
            photo_data.read_files(directory / "release photos")
        ),
        "language": language.BigramModel(releases["language"]["text"], memory=0.6).score,
    }
    for name, fingerprint in fingerprints.items():
        audits[name] = client.audit(
            fingerprint, thieves.get(name) or build_memorizer(releases[name])
        )
    # The audit of version 2 has skipped the deleted records, which this one therefore discounts.
    audits["discounted"] = client.audit(keyed, build_memorizer(releases["keyed 1"]), name="again")
    return audits


def _run_evaluations(client, dataset):
    rows = make_customers(600, 207)
    return {
        "privacy": client.evaluate_privacy(
            dataset, epsilons=[4], model="logistic", epochs=3, shadow_models=2
        ),
        "model": client.evaluate_model(
            build_memorizer(rows[:300]), rows[:300], rows[300:], label="plan"
        ),
    }


def write_archive(directory):
    store = directory / "store"
    with mefa.Client.local(store) as client:
        datasets = _store_datasets(client, directory)
        fingerprints = _build_fingerprints(client, datasets)
        audits = _run_audits(client, datasets, fingerprints, directory)
        resources = {
            "datasets": datasets,
            "fingerprints": fingerprints,
            "audits": audits,
            "evaluations": _run_evaluations(client, datasets["registered"]),
        }
        for name, audit in audits.items():
            if not audit.message.unanswered:
                audit.save_evidence(directory / f"evidence {name}.zip", disclose_controls=True)
        expected = {
            kind: {name: client.get(each.id).to_dict() for name, each in named.items()}
            for kind, named in resources.items()
        }
        expected["public_key"] = client.public_key()
        expected["queued"] = client.fingerprint(
            datasets["groups"], wait=False, families=FAMILIES
        ).id
    expected["token"] = run_cli(
        "token", "create", "--role", "owner", "--store", store
    ).stdout.strip()
    (directory / "expected.json").write_text(json.dumps(expected, indent=1))
    (store / ".reserve").unlink()  # 4 MiB of padding, which every start creates again


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as models:
        os.environ["MEFA_TEXT_ENCODER"] = os.environ["MEFA_PHOTO_ENCODER"] = "none"
        os.environ["MEFA_LANGUAGE_MODEL"] = str(
            save_classifier(language.build_pretrained_model(), Path(models, "tiny"))
        )
        write_archive(Path(scratch))
        shutil.make_archive(str(Path(__file__).with_name("format-3")), "zip", scratch)
