"""Matching a suspect's class names to the dataset's."""

from mefa_server.tasks.classification import predictions


def test_class_names_are_matched_in_linear_time(monkeypatch):
    class CountingKey(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str(self) == str(other)

    comparisons = []
    monkeypatch.setattr(predictions, "_normalise_name", CountingKey)
    names = [f"class {index}" for index in range(1_000)]
    assert predictions.ClassNames(names).find_index("class 999") == 999
    assert len(comparisons) <= 3 * len(names)
