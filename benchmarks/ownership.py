"""Does a black box carry the fingerprints of the owner's own model?"""

import copy
from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier

import mefa
from benchmarks import suspects
from benchmarks.cache import cached, open_temporary_client
from benchmarks.hiding import DATA
from benchmarks.tables import format_table, publish_results
from benchmarks.thieves import BOOSTED, FOREST, MLP
from benchmarks.zoo import run_audit
from benchmarks.zoo_splits import (
    MEMBER_COUNT,
    SUSPECTS,
    compute_answers,
    create_replay_suspect,
    load_split,
)

_SEED = 0
_PRUNED_SHARE = 0.3


def _predict_with_mlp_variants(data: str) -> dict[str, Any]:
    """An MLP's answers as it is, pruned, and fine-tuned for an epoch on 1,000 other rows."""
    records = load_split(data, _SEED)
    x = (
        suspects.fit_preprocessor(records.take(slice(MEMBER_COUNT)).x)
        .transform(records.x)
        .astype(np.float32)
    )
    own = MLPClassifier((256, 128), max_iter=50, random_state=_SEED).fit(
        x[:MEMBER_COUNT], records.y[:MEMBER_COUNT]
    )
    pruned, tuned = copy.deepcopy(own), copy.deepcopy(own)
    for weights in pruned.coefs_:
        weights[np.abs(weights) < np.quantile(np.abs(weights), _PRUNED_SHARE)] = 0
    tuned._optimizer.learning_rate_init = 1e-4
    tuned.partial_fit(x[-1_000:], records.y[-1_000:])
    models = {"as it is": own, "30% of weights pruned": pruned, "fine-tuned": tuned}
    return {
        name: model.predict_proba(x[: 2 * MEMBER_COUNT]).astype(float)
        for name, model in models.items()
    }


@cached
def measure_recognition(data: str, name: str) -> dict[str, str]:
    served = (
        _predict_with_mlp_variants(data)
        if name == MLP
        else {"as it is": compute_answers(data, _SEED, name, True, MEMBER_COUNT)}
    )
    served["rounded to two decimals"] = served["as it is"].round(2)
    with open_temporary_client() as client:
        return _measure_recognition(client, data, served)


def _measure_recognition(client: mefa.Client, data: str, served: dict[str, Any]) -> dict[str, str]:
    dataset = client.register(load_split(data, _SEED).take(slice(MEMBER_COUNT)).pair)
    fingerprint = client.fingerprint(
        dataset, model=create_replay_suspect(data, _SEED, served["as it is"])
    )

    def check(vectors: Any) -> tuple[bool, float]:
        result, _ = run_audit(client, fingerprint.id, create_replay_suspect(data, _SEED, vectors))
        return result.verdict is mefa.Verdict.SUSPECTED, result.inference_score or 0

    cells = {}
    for form, vectors in served.items():
        is_recognised, score = check(vectors)
        cells[f"Served {form}"] = f"{'yes' if is_recognised else 'NO'} ({score:.2f})"
    others = [
        check(compute_answers(data, _SEED, s.name, False, s.rows)) for s in SUSPECTS if not s.guilty
    ]
    recognitions, scores = zip(*others, strict=True)
    return cells | {
        "Trained on other rows": f"{sum(recognitions)} of {len(others)} (at most {max(scores):.2f})"
    }


def main() -> None:
    models = {FOREST: "forest", BOOSTED: "XGBoost", MLP: "MLP"}
    columns = {
        f"{title}, {short}": measure_recognition(data, name)
        for data, title in DATA.items()
        for name, short in models.items()
    }
    rows = [
        [row, *(cells.get(row, "") for cells in columns.values())]
        for row in list(columns.values())[-1]
    ]
    publish_results("ownership", format_table(["Recognised (share carried)", *columns], rows))


if __name__ == "__main__":
    main()
