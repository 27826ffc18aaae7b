"""Times lorascope beside other tools on equal work. See docs/performance.md for the method."""

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIT = "google/vit-base-patch16-224-in21k"
