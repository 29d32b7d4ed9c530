# A GitHub Actions job that holds a pull request to a budget, and shows what it changed.
# `export_step.py FILE` is your own script: it writes `jax.jit(step).lower(*args).as_text(debug_info=True)`.
# If the job runs under `jax.jit` and not `shardwright.jit`, add `--strategy propagate --no-rewrite` to both commands.
name: performance
on: pull_request
jobs:
  plan:
    runs-on: ubuntu-latest
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # It lists shardwright, as a wheel or a git URL.
      - run: pip install -r requirements.txt
      - name: Export the step before and after
        run: |
          git checkout HEAD^1 && python export_step.py "$RUNNER_TEMP/before.mlir"
          git checkout - && python export_step.py "$RUNNER_TEMP/after.mlir"
      - name: Compare
        run: >
          shardwright diff "$RUNNER_TEMP/before.mlir" "$RUNNER_TEMP/after.mlir" --cluster tpu-v5p:64
          --max-slowdown 2 --markdown | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Budget
        run: shardwright plan "$RUNNER_TEMP/after.mlir" --cluster tpu-v5p:64 --budget budget.toml
