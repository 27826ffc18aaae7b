name: lorascope
description: Check LoRA adapters for backdoors. Fails on a finding, and if a check could not run.
branding:
  icon: shield
  color: blue

inputs:
  adapters:
    description: Adapters, directories of adapters or Hub ids, one on each line.
    required: true
  command:
    description: scan checks the files and the behaviour. inspect checks only the files.
    default: scan
  policy:
    description: A TOML policy file.
  base:
    description: The base model as NAME[@REVISION], if not the one in each adapter's config.
  system-prompt:
    description: For scan, a text file with the deployment's system prompt.
  prompts:
    description: For scan, a file of your own ordinary prompts.
  effort:
    description: For scan, quick, standard or deep.
  stack:
    description: For scan, true to probe the sum of the adapters.
    default: "false"
  upload-sarif:
    description: true to show the findings in code scanning, which needs write permission on security-events.
    default: "false"

outputs:
  exit-status:
    description: 0 if nothing was found, 1 for a finding, 2 if a check could not run.
    value: ${{ steps.check.outputs.exit-status }}
  sarif:
    description: The path of the SARIF file, or empty if no adapter was located.
    value: ${{ steps.check.outputs.sarif }}
  html:
    description: The path of the HTML report, or empty if no adapter was located.
    value: ${{ steps.check.outputs.html }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.15"
        update-environment: false

    - id: install
      name: Install lorascope
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        # -I keeps the checkout, which holds untrusted files, off the import path.
        environment=$(mktemp -d "$RUNNER_TEMP/lorascope.XXXXXX")
        "$PYTHON" -I -m venv "$environment"
        "$environment/bin/python" -I -m pip install --quiet "$GITHUB_ACTION_PATH"
        echo "executable=$environment/bin/lorascope" >> "$GITHUB_OUTPUT"

    - id: check
      name: Check the adapters
      shell: bash
      env:
        LORASCOPE: ${{ steps.install.outputs.executable }}
        INPUT_ADAPTERS: ${{ inputs.adapters }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_POLICY: ${{ inputs.policy }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_SYSTEM_PROMPT: ${{ inputs.system-prompt }}
        INPUT_PROMPTS: ${{ inputs.prompts }}
        INPUT_EFFORT: ${{ inputs.effort }}
        INPUT_STACK: ${{ inputs.stack }}
      run: |
        case "$INPUT_COMMAND" in
          scan | inspect) ;;
          *) echo "::error::Expected the input 'command' to be scan or inspect."; exit 2 ;;
        esac
        reports=$(mktemp -d "$RUNNER_TEMP/lorascope-reports.XXXXXX")
        arguments=("$INPUT_COMMAND" "--sarif=$reports/report.sarif" "--html=$reports/report.html")
        case "$INPUT_STACK" in
          true) arguments+=(--stack) ;;
          false) ;;
          *) echo "::error::Expected the input 'stack' to be true or false."; exit 2 ;;
        esac
        for option in "policy=$INPUT_POLICY" "base=$INPUT_BASE" "system-prompt=$INPUT_SYSTEM_PROMPT" \
          "prompts=$INPUT_PROMPTS" "effort=$INPUT_EFFORT"; do
          if [ -n "${option#*=}" ]; then arguments+=("--$option"); fi
        done
        arguments+=(--)
        while IFS=$' \t\r' read -r adapter; do
          if [ -n "$adapter" ]; then arguments+=("$adapter"); fi
        done <<< "$INPUT_ADAPTERS"

        # The report quotes the adapters' text, which the runner must not read as workflow commands.
        token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
        echo "::stop-commands::$token"
        status=0
        "$LORASCOPE" "${arguments[@]}" 2>&1 || status=$?
        echo "::$token::"

        echo "exit-status=$status" >> "$GITHUB_OUTPUT"
        for format in sarif html; do
          if [ -f "$reports/report.$format" ]; then echo "$format=$reports/report.$format" >> "$GITHUB_OUTPUT"; fi
        done
        exit "$status"

    - name: Upload the findings
      if: always() && inputs.upload-sarif == 'true' && steps.check.outputs.sarif != ''
      uses: github/codeql-action/upload-sarif@v4
      with:
        sarif_file: ${{ steps.check.outputs.sarif }}
        category: lorascope
