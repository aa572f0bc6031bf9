"""The built-in `guess` environment: a multi-turn game of finding a number from hints."""

import random
import re

from burnish.envs.env import Env, Step


class Guess(Env):
    """Guess a number from hints of "higher" and "lower".

    With the defaults, binary search always wins, and a player who ignores the hints wins 3 in 7.
    """

    def __init__(self, highest: int = 7, guesses: int = 3) -> None:
        if highest < 2 or guesses < 1:
            raise ValueError("`highest` should be 2 or more, and `guesses` 1 or more")
        self._highest, self._left = highest, guesses
        self._secret = 0

    def reset(self, seed: int) -> str:
        self._secret = random.Random(seed).randint(1, self._highest)
        return f"Guess my number from 1 to {self._highest}. Reply with one number."

    def step(self, response: str) -> Step:
        self._left -= 1
        numbers = set(re.findall(r"(?<![0-9])[0-9]{1,9}(?![0-9])", response))
        guess = int(numbers.pop()) if len(numbers) == 1 else None
        if guess == self._secret or not self._left:
            return Step(reward=float(guess == self._secret), done=True)
        if guess is None:
            return Step("Reply with one number.")
        return Step(f"{'Higher' if self._secret > guess else 'Lower'} than {guess}. Guess again.")
