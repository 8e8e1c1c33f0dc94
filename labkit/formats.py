"""The version of each format that labkit stores or prints. Each file or document holds its own as `format_version`.

A new key needs no new version. A change that an earlier labkit would misread needs one, and a step in `migrate/`.
"""

NOTEBOOK = 2  # labkit's stamp in a notebook's metadata
RUN_REPORT = 1  # report.json
CHECKPOINT = 3  # checkpoint-N/labkit.json and the files beside it
MEASUREMENT = 1  # what `labkit measure` writes
GPU_REPORT = 1  # what `labkit verify --gpu` writes
GRADEBOOK = 1  # gradebook.csv
GRADING_RECORD = 2  # the records/ of a grading folder
RECEIPTS = 1  # .labkit-written.json, by which we know the files that a user has edited
PROGRESS = 1  # .labkit-progress/, which has the last check of each exercise
PLAN = 1  # `labkit plan --json`
COMMAND_OUTPUT = 1  # `--json` of every other command
