"""Batch jobs: `llamakv batch` on files, and `map_table` on data frames.

A row's way through a job on files, which `job` leads:

1. `sources` opens the input as records, with `text_input` and `csv_input`.
2. `rows` makes each record into a request, under the job's `spec`. `columns` fills in the template.
3. `resume` decides which of the rows that `journal` saved can stay. `migration` upgrades what earlier releases saved.
4. `loop` gives the other rows to a runner: `local`, or `ray_pool` on a `ray_cluster`.
5. `answers` turns each result into new columns, and `output` writes them.

`map_table` makes its own rows and its own table, and shares the steps between.
"""
