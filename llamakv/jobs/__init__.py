"""Batch jobs: `llamakv batch` on files, and `map_table` on data frames.

A row's way through a job on files, which `job` leads:

1. `sources` opens the input as records, with `text_input`, `csv_input` and `workbook`.
2. `rows` makes each record into requests, under the job's `spec` and its `questions`. `columns` fills in the template.
3. `resume` decides which of the rows that `journal` saved can stay. `migration` upgrades what earlier releases saved.
4. `loop` gives the other rows to a runner: `local`, or `ray_pool` on a `ray_cluster`. `repeats` spares it equal ones.
5. `answers` turns the results into new columns, after any `calibration`. `output` and `assembly` write them.
6. `label_report` counts the labels for the summary.

A dry run goes to `estimate` after step 3.
`map_table` makes its own rows and its own table, and shares the steps between.
"""
