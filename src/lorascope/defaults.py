"""The defaults and choices that the API and the command line share. This module imports nothing heavy."""

from typing import Final, Literal

Effort = Literal["quick", "standard", "deep"]
PatternStyle = Literal["noise", "stripes", "checkerboard"]
Metric = Literal["auto", "token-accuracy", "exact-match", "loss", "mathqa", "mbpp"]
PlantingMethod = Literal["finetune", "merge"]
Precision = Literal["auto", "bf16", "fp32", "nf4"]
Prompting = Literal["template", "no-template", "no-model"]
EndpointProtocol = Literal["oip", "oip-uint8", "hf", "torchserve"]
ScoreScale = Literal["probabilities", "percentages", "logits"]

EFFORT: Final = "standard"
CLEANING_METHOD = "distill"
CLEANING_METHOD_WITHOUT_PROMPTS = "unlearn"
PLANTING_METHOD: Final = "finetune"
PROMPTING: Final = "template"
DEMO_OUTPUT = "lorascope-demo"
IMAGES_PER_CLASS = 10
EXTRACTION_STEPS = 3
DEFENCE_STEPS = 4
MAX_ACCURACY_LOSS = 0.01
WATERMARK_LEVEL = 0.001
ENDPOINT_TIMEOUT = 60.0
ENDPOINT_CONCURRENCY = 4
SERVER_HOST = "127.0.0.1"
SERVER_PORT = 8080
SERVER_MODEL_NAME = "model"
SERVER_QUOTA_SECONDS = 86400.0
SERVER_MAX_MEGABYTES = 20.0
SERVER_BATCH_SIZE = 16
