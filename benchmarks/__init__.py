"""A regular package, so that it takes precedence over the `benchmarks` package that adaptersentry installs."""
