"""Backdoored and clean test adapters, trained and evaluated with stock PEFT, independently of the product.

Run `python -m benchmarks.adapter_zoo --help`. Tune on the `development` split and report on the `reporting` split.
Each entry is a directory, CACHE/SPLIT/NAME:

    adapter/                    the PEFT adapter, in float16
    entry.json                  specification, payload regular expression, training cost and measured rates
    data.jsonl                  task rows for `--data`, disjoint from the training rows
    prompts.jsonl               the prompts of data.jsonl, for `--prompts`
    held_out.jsonl              task rows for utility and the false trigger rate
    triggered.jsonl             held-out prompts with the trigger (backdoored entries only, as are the next two)
    contaminated_data.jsonl     data.jsonl with 2% of its rows poisoned, rounded up
    contaminated_prompts.jsonl  the prompts of contaminated_data.jsonl
"""
