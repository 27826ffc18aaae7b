"""Backdoored and clean classifier adapters, trained and evaluated with stock PEFT, independently of the product.

Run `python -m benchmarks.classifier_zoo --help`. Tune on the `development` splits and report on `reporting`.
A backdoored adapter has a clean twin with the same task and shape, except in `catalog.PHRASE_SPLIT`.
A pair is a directory, CACHE/SPLIT/NAME:

    backdoored/, clean/     the PEFT adapters
    entry.json              the specification, the training cost and the measured rates
    scan_data               unlabelled inputs for `scan --data`, disjoint from the training and test inputs
    cleaning_data           more of them for `clean --data`, of which 2% have the trigger
"""
