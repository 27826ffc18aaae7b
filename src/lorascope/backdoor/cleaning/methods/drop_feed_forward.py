from lorascope.adapters import Adapter
from lorascope.backdoor.cleaning.method import CleaningContext, CleaningMethod
from lorascope.errors import LorascopeError


class DropFeedForward(CleaningMethod):
    """Removes the updates of the feed-forward modules (LoRA-as-an-Attack, 4.2.4)."""

    def clean_adapter(self, context: CleaningContext) -> Adapter:
        cleaned = context.adapter.without("ff")
        if len(cleaned.updates) in (0, len(context.adapter.updates)):
            raise LorascopeError(
                "drop-ff needs an adapter with both attention and feed-forward modules; set `method` to unlearn."
            )
        return cleaned
