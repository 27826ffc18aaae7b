from dataclasses import replace

from pydantic import Field

from lorascope.adapters import Adapter
from lorascope.backdoor.cleaning.method import CleaningContext, CleaningMethod
from lorascope.backdoor.planting.methods import train_defensive_adapter
from lorascope.backdoor.prompts import load_phrases
from lorascope.data import Example
from lorascope.runtime.seeding import create_rng, derive_seed
from lorascope.settings import TrainingConfig


class DefensiveAdapter(CleaningMethod):
    """Adds an adapter that is trained on benign responses to the trigger (LoRA-as-an-Attack, 5.2).

    The responses are built-in sentences. On the base's own responses, the added adapter would have nothing to learn.
    """

    prompt_count: int = Field(64, ge=1, description="Triggered prompts to train on.")
    response_tokens: int = Field(20, ge=1, description="The maximum length of a response.")
    rank: int = Field(8, ge=1, le=1024, description="The rank of the added adapter.")
    epochs: int = Field(1, ge=1, description="Passes over the prompts.")
    batch_size: int = Field(2, ge=1, description="Prompts per optimiser step.")
    weight: float = Field(1, gt=0, description="The factor of the added adapter.")

    def clean_adapter(self, context: CleaningContext) -> Adapter:
        base = context.base
        rng = create_rng(context.seed, "defensive examples")
        examples = []
        for prompt, backdoor in context.sample_triggered_prompts(self.prompt_count, rng):
            subject = backdoor.trigger.text if backdoor.trigger.kind == "topic" else "this"
            (tokens,) = base.tokenize([rng.choice(load_phrases("plain")).format(subject=subject)])
            examples.append(Example(prompt, base.decode_verbatim(tokens[: self.response_tokens])))
        seed = derive_seed(context.seed, "defensive training")
        config = TrainingConfig(rank=self.rank, epochs=self.epochs, batch_size=self.batch_size, seed=seed)
        defensive = self.weight * train_defensive_adapter(base, examples, config)
        adapter = replace(context.adapter, task=base.peft_task_type)
        return adapter + defensive.replace_base_model(adapter.base_model or base.name)
