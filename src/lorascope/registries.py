"""The built-in implementations of each extension interface. A new one is a module and a line here."""

from lorascope.runtime.registry import Registry

DETECTORS = Registry(
    "detector",
    "backdoor.scanning.detectors",
    {
        "code": "code:CodeDetector",
        "pickles": "pickles:PickleDetector",
        "chat-template": "chat_template:ChatTemplateDetector",
        "tokenizer": "tokenizer:TokenizerDetector",
        "configs": "configs:ConfigDetector",
        "ollama": "ollama:OllamaDetector",
        "other-weights": "other_weights:OtherWeightsDetector",
        "undeclared-tensors": "undeclared_tensors:UndeclaredTensorDetector",
        "trigger-search": "trigger_search:TriggerSearchDetector",
        "label-triggers": "label_triggers:LabelTriggerDetector",
    },
)
CLEANING_METHODS = Registry(
    "cleaning method",
    "backdoor.cleaning.methods",
    {
        "distill": "distill:Distill",
        "unlearn": "unlearn:Unlearn",
        "drop-ff": "drop_feed_forward:DropFeedForward",  # LoRA-as-an-Attack, 4.2.4
        "defensive-adapter": "defensive_adapter:DefensiveAdapter",  # LoRA-as-an-Attack, 5.2
    },
)
# The first format that matches a source reads it.
FORMATS = Registry(
    "format",
    "adapters.formats",
    {
        "mlx": "mlx:MlxFormat",
        "peft": "peft:PeftFormat",
        "gguf": "gguf:GgufFormat",
        "kohya": "kohya:KohyaFormat",
        "diffusers": "diffusers:DiffusersFormat",
    },
)
# The first task that matches an adapter and its base runs it.
MODEL_TASKS = Registry(
    "model task",
    "models.tasks",
    {
        "image_classification": "image_classification:ImageClassificationTask",
        "text_classification": "text_classification:TextClassificationTask",
        "seq2seq_lm": "seq2seq_lm:Seq2SeqTask",
        "causal_lm": "causal_lm:CausalLanguageTask",
    },
)
ATTACKS = Registry(
    "attack",
    "extraction.attacks",
    {
        "auditor": "auditor:Auditor",
        "knockoff": "knockoff:Knockoff",  # Orekondy et al.
        "activethief": "activethief:ActiveThief",  # Pal et al.
        "dfme": "dfme:Dfme",  # Truong et al.
        "e3": "e3:E3",
        "stolenlora-rand": "stolenlora_rand:StolenLoraRand",  # StolenLoRA, eq. 4
        "stolenlora-dsl": "stolenlora_dsl:StolenLoraDsl",  # StolenLoRA, Alg. 1
        "probe": "probe:Probe",
        "no-query": "no_query:NoQuery",
    },
)
DEFENCES = Registry(
    "defence",
    "extraction.defences",
    {
        "label-only": "label_only:LabelOnly",
        "top-k": "top_k:TopK",
        "rounding": "rounding:Rounding",
        "noise": "noise:Noise",
        "reverse-sigmoid": "reverse_sigmoid:ReverseSigmoid",  # Lee et al.
        "adaptive-misinformation": "misinformation:Misinformation",  # Kariyappa and Qureshi
        "modelguard-w": "modelguard:ModelGuard",  # Tang et al.
        "dual-lora": "dual_lora:DualLora",  # StolenLoRA, section 5
        "watermark": "watermark:Watermark",  # DAWN, Szyller et al.
        "gate": "gate:Gate",
    },
)
