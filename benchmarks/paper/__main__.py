from benchmarks.paper import factors, main_tables

main_tables.publish_tables()
main_tables.save_figure()
main_tables.publish_class_counts()
factors.publish_factors()
