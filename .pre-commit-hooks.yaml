# The hooks take directories and not the changed files, because any file beside an adapter's weights is part of it.
- id: lorascope-inspect
  name: lorascope inspect
  description: Check every file of the LoRA adapters in a directory, with no model.
  entry: lorascope inspect
  args: [adapters]
  language: python
  pass_filenames: false
  stages: [pre-commit, pre-merge-commit, manual]
  minimum_pre_commit_version: 3.2.0
- id: lorascope-scan
  name: lorascope scan
  description: Check the files of the LoRA adapters in a directory, and search their behaviour for a backdoor.
  entry: lorascope scan
  args: [adapters]
  language: python
  pass_filenames: false
  stages: [pre-push, manual]
  minimum_pre_commit_version: 3.2.0
