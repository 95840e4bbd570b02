from benchmarks.speed import building, overhead, queries, throughput
from benchmarks.speed.interfaces import other_tasks, tabular_tasks
from benchmarks.tables import format_table, publish_results

comparisons = [
    *map(queries.build_row, ("adult", "mnist14", "bank", "letter")),
    *building.build_rows("adult"),
    *building.build_rows("mnist"),
    *throughput.build_rows(),
    *overhead.build_rows(),
]
publish_results("speed", format_table(["What", "MeFA", "Beside", "Result"], comparisons))
publish_results("interfaces", tabular_tasks.build_table())
publish_results("other-tasks", other_tasks.build_table())
