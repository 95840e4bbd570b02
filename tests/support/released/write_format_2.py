"""Writes format-2.zip: a store, its releases and its bundles. It needs commit 23777d5.

    PYTHONPATH=RELEASE/client_sdk:RELEASE/server python -m tests.support.released.write_format_2

Each archive here was written once, by the release that it pins, and is never written again.
"""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

import mefa
from tests.support.data import make_arrays, make_customers
from tests.support.released.suspects import build_memorizer, guesser
from tests.support.servers import run_cli

FAMILIES = {"families": ["tree", "lr_l2"]}


def _add_typed_columns(frame):
    rng, count = np.random.default_rng(0), len(frame)
    return frame.assign(
        region=pd.Categorical(frame["region"]),
        score=np.where(rng.random(count) < 0.2, np.nan, rng.normal(size=count)).astype("float32"),
        joined=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(999, size=count), "D"),
        note=pd.Series(rng.choice(["Łódź", "a,b"], count)).mask(rng.random(count) < 0.2),
    )


def _store_datasets(client, directory):
    table = make_customers(1_200, 100).assign(email=[f"{n}@example.org" for n in range(1_200)])
    table.to_csv(directory / "customers.csv", index=False)
    typed, twice = _add_typed_columns(make_customers(400, 101)), make_customers(200, 102)
    typed.to_parquet(directory / "typed.parquet")
    twice.to_parquet(directory / "twice.parquet")
    np.savez(directory / "arrays.npz", **dict(zip("xy", make_arrays(300, 103), strict=True)))
    return {
        "sealed": client.seal(
            directory / "customers.csv", label="plan", exclude=["email"], withhold=200
        ),
        "registered": client.register(
            typed[:300], label="plan", controls=typed[300:], random_split=True, name="typed"
        ),
        "no controls": client.register(make_customers(300, 104), label="plan"),
        "array": client.seal(directory / "arrays.npz", withhold=60),
        "sealed once": client.seal(twice, label="plan", name="twice"),
        "sealed twice": client.seal(twice, label="plan", name="twice"),
    }


def _build_fingerprints(client, datasets):
    sealed = datasets["sealed"]
    return {
        **{
            name: client.fingerprint(datasets[name], **FAMILIES)
            for name in ("sealed", "registered", "no controls", "array")
        },
        "paper": client.fingerprint(
            sealed, method="paper", families=["forest"], settings_per_family=1
        ),
        "ownership": client.fingerprint(
            sealed, model=build_memorizer(sealed.release()), families=["forest", "lr_l2"]
        ),
    }


def _run_audits(client, datasets, fingerprints, directory):
    fingerprint, thief = fingerprints["sealed"], build_memorizer(datasets["sealed"].release())
    licensee = build_memorizer(datasets["sealed"].release(recipient="acme"))
    datasets["sealed"].release(recipient="bolt")
    remaining_calls = iter(range(3))

    def fail_after_three_calls(rows):
        next(remaining_calls)
        return guesser(rows)

    with suppress(mefa.SuspectError):
        client.audit(
            fingerprint, fail_after_three_calls, name="guesser", batch_size=30, max_queries=250
        )
    return {
        "unfinished": client.list_audits()[-1],
        "innocent": client.audit(fingerprint, guesser, max_queries=250),
        "convicted": client.audit(fingerprint, thief),
        "kept going": client.audit(fingerprint, thief, max_queries=400, stop_early=False),
        "all asked": client.audit(fingerprint, thief, max_queries=2_000, stop_early=False),
        "trace": client.trace(fingerprint, licensee, max_queries=2_000),
        "watched": next(
            client.watch(fingerprint, guesser, every=0, name="watched", max_queries=100)
        ),
        "registered": client.audit(
            fingerprints["registered"], build_memorizer(datasets["registered"].release())
        ),
        "no controls": client.audit(
            fingerprints["no controls"], build_memorizer(datasets["no controls"].release())
        ),
        "array": client.audit(fingerprints["array"], guesser),
        "paper": client.audit(fingerprints["paper"], thief),
        "ownership": client.audit(fingerprints["ownership"], thief),
        "members alone": client.write_queries(
            fingerprints["paper"], directory / "queries.csv", name="shown"
        ),
    }


def _save_outputs(datasets, audits, directory):
    """Returns whether each audit's bundle verifies."""
    for name, dataset in datasets.items():
        dataset.save_release(
            directory / f"release {name}.{'npz' if dataset.is_array else 'parquet'}"
        )
    datasets["sealed"].save_release(directory / "release acme.csv", recipient="acme")
    verifies = {}
    for name, audit in audits.items():
        if not audit.message.unanswered:
            bundle = audit.save_evidence(directory / f"evidence {name}.zip", disclose_controls=True)
            verifies[name] = run_cli("verify", bundle, check=False).returncode == 0
    return verifies


def write_archive(directory):
    store = directory / "store"
    with mefa.Client.local(store) as client:
        datasets = _store_datasets(client, directory)
        fingerprints = _build_fingerprints(client, datasets)
        audits = _run_audits(client, datasets, fingerprints, directory)
        evaluation = client.evaluate_privacy(
            datasets["sealed"], epsilons=[4], model="logistic", epochs=3, shadow_models=2,
            fingerprint=fingerprints["sealed"],
        )  # fmt: skip
        verifies = _save_outputs(datasets, audits, directory)
        resources = {
            "datasets": datasets,
            "fingerprints": fingerprints,
            "audits": audits,
            "evaluations": {"sealed": evaluation},
        }
        expected = {
            kind: {name: client.get(each.id).to_dict() for name, each in named.items()}
            for kind, named in resources.items()
        }
        queued = client.fingerprint(datasets["sealed once"], wait=False, **FAMILIES)
    token = run_cli("token", "create", "--role", "owner", "--store", store).stdout.strip()
    expected |= {"verifies": verifies, "queued": queued.id, "token": token}
    (directory / "expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_archive(Path(scratch))
        shutil.make_archive(str(Path(__file__).with_name("format-2")), "zip", scratch)
