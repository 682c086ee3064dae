"""The guesses of one step. A model's stay on the device, so none has to reach the host to be run.

The host cannot know how many guesses of the step in flight came true. So the next step starts where
it would if none had, and *carries* the tokens that were picked after those guesses: it runs them
as guesses of its own. One is true if the guesses before it were. New guesses come after them all.

    the step in flight runs   A  b  c              A is known, and b and c are guesses
    and picks                    B  C  D           C is true if b is B, and D if c is C too
    the next step runs           B  C  D  e  f     C and D are carried, and e and f are new

Wherever the true tokens end, the next step has that row, and so it makes at least one token.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from engine_core.backends.batch import NO_TOKEN, Draw, picked
from engine_core.backends.interface import Backend
from engine_core.scheduling.plan import Chunk


class Draft(Struct):
    """The rows that follow a decode's own."""

    chunk: Chunk
    room: int  # for new guesses
    start: int  # the position of the first
    carried: Sequence[int] = ()
    trust: float = 1.0  # the chance that all of those are true

    # A drafter fills in the rest.
    guesses: list[int] = []  # each an id or `picked`
    # For each guess, the chance that all is right up to there if the carried tokens are.
    chances: list[float] = []
    assumed: int | None = None  # the token before the guesses, if the drafter had to guess that too
    tried: Sequence[int] = ()  # a model's guesses, whether or not they are checked
    learn: Callable[[list[int], list[int]], None] | None = None  # from those, and the true tokens

    def carry(self, picks: list[int], trust: float) -> None:
        self.carried, self.trust = picks, trust
        self.room = min(self.room, self.chunk.lookahead - len(picks))
        self.start += len(picks)

    def cut(self, length: int) -> None:
        del self.guesses[length:], self.chances[length:]

    def settle(self) -> int:
        """Once the step before is committed: drop the guesses if they follow a wrong token, and
        return how many carried tokens are true."""
        known = self.chunk.token_ids
        if len(known) < self.start or self.assumed not in (None, known[-1]):
            self.cut(0)
        return len(known) - self.chunk.end


class Drafts(dict[int, Draft]):
    """By chunk index. A drafter is given one for each chunk that has lookahead."""

    def __init__(
        self,
        backend: Backend[Any],
        needs_rounds: Callable[[Chunk], bool],
        chunks: list[Chunk],
        firsts: list[int],
        num_picks: int = 0,
    ) -> None:
        """Guesses that need rounds are checked by the host one by one, so no step can carry them.
        `firsts` are the chunks' first tokens. The step in flight left `num_picks` picks.
        """
        self.chunks, self.firsts, self.needs_rounds = chunks, firsts, needs_rounds
        self._backend, self._num_picks = backend, num_picks
        self._unread: list[tuple[list[int], Callable[[], list[int]]]] = []
        self._ids: dict[int, int] = {}

    def drop_idle(self) -> None:
        """Most get no guess, and the rest of the step need not look at those."""
        for index in [i for i, d in self.items() if not (d.guesses or d.carried or d.tried)]:
            del self[index]

    def sample(self, logits: Any, draws: list[Draw]) -> list[int]:
        """Queue a model's guesses, and return them as `picked`."""
        picks = list(map(picked, range(self._num_picks, self._num_picks + len(draws))))
        self._unread.append((picks, self._backend.sample(logits, draws, keep=self._num_picks)))
        self._num_picks += len(draws)
        return picks

    def report(self, draft: Draft, made: list[int]) -> None:
        """Tell a model what its step made, before that is committed, if it guessed from there."""
        if draft.learn and len(draft.chunk.token_ids) == draft.start:
            draft.learn(self.ids(draft.tried), made)

    def ids(self, guesses: Iterable[int]) -> list[int]:
        """Wait for those that are `picked`. A row with no token gives 0, as on the device."""
        while self._unread:
            picks, wait = self._unread.pop()
            self._ids.update(zip(picks, [0 if t == NO_TOKEN else t for t in wait()], strict=True))
        return [self._ids.get(guess, guess) for guess in guesses]
