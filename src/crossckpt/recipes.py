"""What a Trainer's `recipe` is made of."""

from crossckpt.core.recipe import CausalIrl, Coral, Dial, Distance, Irm, Miro, Mmd, MovingAverage, Recipe, Warmup
from crossckpt.train.user_terms import Custom

__all__ = [
    "CausalIrl",
    "Coral",
    "Custom",
    "Dial",
    "Distance",
    "Irm",
    "Miro",
    "Mmd",
    "MovingAverage",
    "Recipe",
    "Warmup",
]
