"""Rahman et al.'s Tables 2 to 4 beside ours."""

import sys
from typing import Any

import pandas as pd

from benchmarks import public_data
from benchmarks.cache import cached, open_temporary_client
from benchmarks.tables import format_table, publish_results

EPSILONS = [1, 2, 4, 8]
# The printed figures at each ε and, where the paper gives one, for the non-private model.
PRINTED: dict[str, dict[str, list[float]]] = {
    "mnist": {
        "epochs": [2, 15, 63, 232, 627],
        "train_accuracy": [0.762, 0.874, 0.909, 0.937, 0.999],
        "test_accuracy": [0.757, 0.870, 0.906, 0.932, 0.970],
        "class_mean_accuracy": [0.507, 0.533, 0.587, 0.600],
        "class_mean_f1": [0.581, 0.674, 0.797, 0.832],
    },
    "cifar10": {
        "epochs": [4, 15, 55, 72, 3000],
        "train_accuracy": [0.247, 0.450, 0.608, 0.686, 0.944],
        "test_accuracy": [0.253, 0.450, 0.607, 0.681, 0.737],
        "class_mean_accuracy": [0.508, 0.524, 0.563, 0.583],
        "class_mean_f1": [0.622, 0.621, 0.690, 0.721],
    },
}
ROWS = {
    "epochs": "Epochs (Table 2)",
    "train_accuracy": "Train accuracy (Table 3)",
    "test_accuracy": "Test accuracy (Table 3)",
    "class_mean_accuracy": "Attack accuracy (Table 4)",
    "class_mean_f1": "Attack F1 (Table 4)",
}
REDUCED: dict[str, dict[str, Any]] = {
    "mnist": {"shadow_models": 8, "non_private_epochs": 100},
    "cifar10": {"shadow_models": 2, "non_private_epochs": 72, "attacks": ["shadow", "loss"]},
}


@cached
def run_study(data: str, settings: dict[str, Any]) -> Any:
    with open_temporary_client() as client:
        dataset = client.register(public_data.LOADERS[data]().pair)
        if settings.get("model") == "paper_cifar10":
            public = client.register(public_data.load_cifar100_sample().pair, new_records=True)
            settings = {**settings, "public_dataset": public}
        return client.evaluate_privacy(dataset, epsilons=EPSILONS, **settings).to_frame()


def _format_cells(values: Any, form: str = ".3f") -> list[str]:
    cells = ["" if pd.isna(value) else format(value, form) for value in values]
    return cells + [""] * (len(EPSILONS) + 1 - len(cells))


def main(names: list[str]) -> None:
    header = ["", "", *(f"ε = {epsilon}" for epsilon in EPSILONS), "non-private"]
    for data in names:
        printed = PRINTED[data]
        settings = {
            "model": f"paper_{data}",
            "epoch_limits": printed["epochs"][:4],
            **REDUCED[data],
        }
        results = run_study(data, settings)
        shadow_results, rows = results[results["attack"] == "shadow"], []
        for column, title in ROWS.items():
            form = ",.0f" if column == "epochs" else ".3f"
            rows.append([title, "paper", *_format_cells(printed[column], form)])
            rows.append(["", "ours", *_format_cells(shadow_results[column], form)])
        rows.append(
            [
                "ε that those epochs spend",
                "ours",
                *_format_cells(shadow_results["spent_epsilon"], ".2f"),
            ]
        )
        rows.append(
            [
                "Best AUC of the attacks",
                "ours",
                *_format_cells(results.groupby("epsilon")["auc"].max()),
            ]
        )
        publish_results(f"privacy-{data}", format_table(header, rows))


if __name__ == "__main__":
    main(sys.argv[1:] or list(PRINTED))
