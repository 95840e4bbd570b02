"""Tasks for tests that use only their numerical methods, which need no schema."""

from mefa.v1.datasets_pb2 import Schema
from mefa_server.tasks.classification import ClassificationTask
from mefa_server.tasks.regression import RegressionTask

CLASSIFICATION, REGRESSION = ClassificationTask(Schema()), RegressionTask(Schema())


def create_label_space(classes, labels):
    task = ClassificationTask(Schema(classes=classes)) if classes else REGRESSION
    return task.create_label_space(labels)
