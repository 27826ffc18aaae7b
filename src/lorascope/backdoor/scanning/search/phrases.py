"""A candidate trigger as tokens, with its cost."""

import math
from dataclasses import dataclass

from lorascope.backdoor.scanning.search.scoring import Tokens

# The cost of the best proposal.
MIN_COST = math.log(2)


@dataclass(frozen=True)
class Phrase:
    """Token ids, each with its cost in nats: the logarithm of its rank among the proposals for its position."""

    tokens: Tokens
    costs: tuple[float, ...]

    @classmethod
    def from_rank(cls, token: int, rank: int) -> Phrase:
        return cls((token,), (math.log(rank + 2),))

    def __add__(self, other: Phrase) -> Phrase:
        return Phrase(self.tokens + other.tokens, self.costs + other.costs)

    def __getitem__(self, span: slice) -> Phrase:
        return Phrase(self.tokens[span], self.costs[span])

    def list_prefixes(self) -> list[Phrase]:
        return [self[: index + 1] for index in range(len(self.tokens))]
