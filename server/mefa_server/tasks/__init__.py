"""The registry of tasks. Each task is a package here that implements `Task`."""

from mefa.v1 import datasets_pb2 as pb
from mefa_server.tasks.base import LabelledTask, Task
from mefa_server.tasks.classification import ClassificationTask
from mefa_server.tasks.language import LanguageTask
from mefa_server.tasks.regression import RegressionTask

TASKS: dict[int, type[Task]] = {
    pb.TASK_CLASSIFICATION: ClassificationTask,
    pb.TASK_REGRESSION: RegressionTask,
    pb.TASK_LANGUAGE: LanguageTask,
}


def create_task(schema: pb.Schema) -> Task:
    """Create the task of `schema`. A schema that names none is for classification."""
    return TASKS[schema.task or pb.TASK_CLASSIFICATION](schema)


def create_labelled_task(schema: pb.Schema) -> LabelledTask:
    """Create the task of `schema`, which must be one with a label."""
    task = create_task(schema)
    assert isinstance(task, LabelledTask)
    return task
