"""Picks the core that should give a request its first token soonest. No I/O and no clock.

Everything is priced in prompt tokens. Our own requests are counted as they are sent, since a
burst is over before any core has reported it; other frontends' come from the cores' reports.
"""

from collections import OrderedDict
from collections.abc import Collection, KeysView
from dataclasses import dataclass, field

from engine_core.proto.messages import CoreInfo, EngineCoreRequest, SchedulerStats

REQUEST_COST = 24
"""For each request that a core has, since they share its steps."""

SEAT_COST = 256
"""For each request that must end before there is a seat."""

MISS_COST = 4
"""For each token that a core would have to compute: those who come later wait for it too."""

POPULAR_FROM, POPULAR_AT = 4, 10
"""A popular prefix is worth a copy on every core, so between these uses its pull fades."""

REPORT_SECONDS = 3.0
"""How long a report of other frontends' load is believed."""


@dataclass(slots=True)
class _Core:
    info: CoreInfo
    requests: int = 0
    prompt_tokens: int = 0  # of those that have no token yet
    others_requests: int = 0
    others_prompt_tokens: int = 0
    reported_at: float = 0.0
    last_pick: int = 0
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)  # sent to it, oldest first

    def backlog(self, now: float) -> int:
        fresh = now - self.reported_at < REPORT_SECONDS
        requests = self.requests + fresh * self.others_requests
        seatless = max(0, requests + 1 - self.info.max_num_seqs)
        tokens = self.prompt_tokens + fresh * self.others_prompt_tokens
        return tokens + REQUEST_COST * requests + SEAT_COST * seatless


class Router:
    def __init__(self) -> None:
        self._cores: dict[int, _Core] = {}
        self._uses: OrderedDict[int, int] = OrderedDict()  # by block, the least recent first
        self._picks = 0

    @property
    def ranks(self) -> KeysView[int]:
        return self._cores.keys()

    def add_core(self, rank: int, info: CoreInfo) -> None:
        self._cores[rank] = _Core(info)

    def remove_core(self, rank: int) -> None:
        del self._cores[rank]

    def info(self, rank: int) -> CoreInfo:
        return self._cores[rank].info

    def num_requests(self, rank: int) -> int:
        return self._cores[rank].requests

    def forget_prefixes(self) -> None:
        for core in self._cores.values():
            core.blocks.clear()

    def report(self, rank: int, stats: SchedulerStats, now: float) -> None:
        core = self._cores[rank]
        core.others_requests = max(
            0, stats.num_running_reqs + stats.num_waiting_reqs - core.requests
        )
        core.others_prompt_tokens = core.others_requests and max(
            0, stats.num_pending_tokens - core.prompt_tokens
        )
        core.reported_at = now

    def pick(
        self, request: EngineCoreRequest, ranks: Collection[int], now: float, samples: int = 1
    ) -> tuple[int, int]:
        """Choose among `ranks`. Return the rank, and the tokens that it will probably compute."""
        token_ids = request.prompt_token_ids + request.output_token_ids
        size = next(iter(self._cores.values())).info.block_size
        blocks = _block_keys(token_ids, request, size) if len(self._cores) > 1 else []
        pulls = [_pull(self._uses.get(key, 0)) for key in blocks]
        hits = {rank: _num_held(self._cores[rank], blocks) for rank in ranks}

        def cost(rank: int) -> tuple[float, int]:
            core = self._cores[rank]
            missed = int(size * sum(pulls[hits[rank] :]))
            return core.backlog(now) + MISS_COST * missed, core.last_pick

        rank = min(ranks, key=cost)
        core, uncached = self._cores[rank], len(token_ids) - size * hits[rank]
        self._picks = core.last_pick = self._picks + 1
        core.requests += samples
        core.prompt_tokens += uncached
        self._remember(core, blocks)
        return rank, uncached

    def release(self, rank: int, requests: int, prompt_tokens: int) -> None:
        """Undo what `pick` counted: the prompt's tokens at a request's first output, and the
        request itself when it ends."""
        self._cores[rank].requests -= requests
        self._cores[rank].prompt_tokens -= prompt_tokens

    def _remember(self, core: _Core, blocks: list[int]) -> None:
        # Last block first, as a core frees them, so that we forget in the order that it evicts.
        for key in reversed(blocks):
            self._uses[key] = self._uses.pop(key, 0) + 1
            if core.info.enable_prefix_caching:
                core.blocks[key] = core.blocks.pop(key, None)
        while len(core.blocks) > core.info.num_blocks:
            core.blocks.popitem(last=False)
        capacity = sum(each.info.num_blocks for each in self._cores.values())
        while len(self._uses) > capacity:
            self._uses.popitem(last=False)


def _block_keys(token_ids: list[int], request: EngineCoreRequest, size: int) -> list[int]:
    """A hash of each block with all that comes before it. A collision costs only a cache hit, so
    Python's own hash will do."""
    images: dict[int, int] = {}  # by the block in which they begin; later keys chain from it
    for feature in request.mm_features:
        block = feature.offset // size
        images[block] = hash((images.get(block), feature.digest))
    key = hash((request.cache_salt, request.adapter and request.adapter.digest))
    return [
        key := hash((key, images.get(block), *token_ids[block * size : (block + 1) * size]))
        for block in range(len(token_ids) // size)
    ]


def _pull(uses: int) -> float:
    return min(1.0, max(0.0, (POPULAR_AT - uses) / (POPULAR_AT - POPULAR_FROM)))


def _num_held(core: _Core, blocks: list[int]) -> int:
    return next((at for at, key in enumerate(blocks) if key not in core.blocks), len(blocks))
