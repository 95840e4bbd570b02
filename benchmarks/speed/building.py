"""Building a fingerprint, beside the paper's models and SACRO-ML's shadow models."""

import time
from typing import Any

from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost.sklearn import XGBClassifier

from benchmarks import attack_peers, public_data, suspects
from benchmarks.cache import cached, open_temporary_client
from benchmarks.paper.methods import map_in_parallel
from benchmarks.speed.timing import time_call
from benchmarks.zoo_splits import MEMBER_COUNT, load_split

_STOCK: list[Any] = [
    lambda inputs, classes: CalibratedClassifierCV(SVC(), ensemble=False, cv=2),
    lambda inputs, classes: XGBClassifier(n_estimators=50, n_jobs=1),
    lambda inputs, classes: suspects.TorchMLP([150, 32] if inputs < 300 else [500, 150], epochs=20),
    lambda inputs, classes: suspects.create_lasso(1, classes),
    lambda inputs, classes: RandomForestClassifier(),
    lambda inputs, classes: LogisticRegression(),
    lambda inputs, classes: DecisionTreeClassifier(),
]


def _time_stock_model(members: public_data.Records, family: int) -> float:
    started = time.process_time()
    suspects.fit(_STOCK[family], members, 0)(members.x)
    return time.process_time() - started


def _time_paper_models(data: str) -> float:
    """One model of each family, scaled to twenty of each on two cores."""
    members = load_split(data, 0).take(slice(MEMBER_COUNT))
    return float(sum(map_in_parallel("", _time_stock_model, members, range(len(_STOCK)))) * 20 / 2)


def _time_fingerprint(data: str) -> float:
    """The peers' imports are not timed, so a small job first loads the training libraries."""
    records = load_split(data, 0)
    with open_temporary_client() as client:
        client.fingerprint(warm := client.seal(records.take(slice(300)).pair), families=["tree"])
        client.delete(warm)
        return time_call(
            client.fingerprint,
            client.seal(records.take(slice(2 * MEMBER_COUNT)).pair, new_records=True),
        )[0]


@cached
def build_rows(data: str) -> list[list[str]]:
    mefa_seconds = _time_fingerprint(data)
    baselines = {"the paper's 140 models": _time_paper_models(data)}
    if data == "adult":
        attacks, _ = attack_peers.run_attacks(
            load_split(data, 0).take(slice(4 * MEMBER_COUNT)), "forest", "sacro"
        )
        baselines["SACRO-ML's LiRA, 16 forests"] = attacks["SACRO-ML LiRA, offline"]["seconds"]
    return [
        [
            f"A fingerprint of 20,000 rows, {data}",
            f"{mefa_seconds:.1f} s",
            f"{name}: {peer_seconds:,.1f} s",
            f"{peer_seconds / mefa_seconds:.1f}× as fast",
        ]
        for name, peer_seconds in baselines.items()
    ]
