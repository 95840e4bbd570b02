"""What the default training reaches at each ε, and how much of ε its canaries show."""

from typing import Any

from benchmarks import public_data
from benchmarks.cache import cached, open_temporary_client
from benchmarks.tables import format_table, publish_results

EPSILONS = [1, 2, 4, 8]
_MORE_RUNS = 3  # on MNIST, at the largest ε
_STUDIES = {
    "MNIST, `mlp`": ("mnist", 70_000, "mlp"),
    "CIFAR-10, `pretrained`": ("cifar10", 15_000, "pretrained"),
}


@cached
def run_study(data: str, records: int, model: str, seed: int, **settings: Any) -> Any:
    with open_temporary_client() as client:
        dataset = client.register(public_data.LOADERS[data]().shuffle(0).take(slice(records)).pair)
        settings = {"epsilons": EPSILONS, "attacks": ["loss"], **settings}
        return client.evaluate_privacy(dataset, model=model, seed=seed, **settings).to_frame()


def main() -> None:
    rows = []
    for name, arguments in _STUDIES.items():
        frame = run_study(*arguments, 0)
        rows.append([name, "Test accuracy", *map("{:.3f}".format, frame["test_accuracy"])])
        bounds = map("{:.2f}".format, frame["epsilon_lower_bound"].dropna())
        rows.append(["", "ε shown by canaries", *bounds, ""])
    last = {"epsilons": EPSILONS[-1:], "non_private_epochs": 1}
    repeats = [run_study("mnist", 70_000, "mlp", seed + 1, **last) for seed in range(_MORE_RUNS)]
    shown = ", ".join(f"{each['epsilon_lower_bound'][0]:.2f}" for each in repeats)
    header = ["", "", *(f"ε = {epsilon}" for epsilon in EPSILONS), "non-private"]
    text = f"{_MORE_RUNS} more runs on MNIST at ε = {EPSILONS[-1]} showed {shown}."
    publish_results("privacy-defaults", f"{format_table(header, rows)}\n\n{text}")


if __name__ == "__main__":
    main()
