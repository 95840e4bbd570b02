"""A CNN trained on 15,000 CIFAR-10 images, and its innocent twin."""

import mefa
from benchmarks import public_data
from benchmarks.cache import cached, open_temporary_client
from benchmarks.strong_models import train_cnn
from benchmarks.tables import format_table, publish_results

_RECORDS = 15_000
_CONTROLS = 1_666  # a tenth of what is sealed
_EPOCHS = 12


@cached
def audit_twins() -> list[list[object]]:
    with open_temporary_client() as client:
        return _audit_twins(client, public_data.load_cifar10().shuffle(0))


def _audit_twins(client: mefa.Client, images: public_data.Records) -> list[list[object]]:
    dataset = client.seal(images.take(slice(_RECORDS + _CONTROLS)).pair, withhold=_CONTROLS)
    job = client.fingerprint(dataset, wait=False)
    sides = {
        "The release": public_data.Records(*dataset.release()),
        "15,000 other images": images.take(slice(20_000, 20_000 + _RECORDS)),
    }
    models = {name: train_cnn(side, _EPOCHS, 0) for name, side in sides.items()}
    test = images.take(slice(-5_000, None))
    rows: list[list[object]] = []
    for name, model in models.items():
        result = client.audit(job.result(), model)
        accuracies = (
            f"{(model(r.x).argmax(axis=1) == r.y).mean():.2f}" for r in (sides[name], test)
        )
        rows.append([name, *accuracies, result.verdict and result.verdict.name, result.queries])
    return rows


if __name__ == "__main__":
    header = ["CNN trained on", "Train accuracy", "Test accuracy", "Verdict", "Queries"]
    publish_results("images", format_table(header, audit_twins()))
