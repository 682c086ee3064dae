"""Divides the memory among models, from their estimates. No I/O.

A model's *company* is the model with as many of the others as fit beside it, the smallest first,
when each has its least KV pool. Within a company the pools rise to a common level, and none goes
past what it wants. A model keeps the lowest pool that any company gives it, so every company fits,
and its context is the same whenever it is loaded.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from engine_core.proto.errors import ConfigError
from engine_core.proto.survey import HOST, Estimate, Memory

HOST_SHARE = 0.9
"""Of the host's free memory. The rest is for the frontend, adapters and the estimates' errors."""

Needs = Mapping[str, int]
"""Bytes, by device."""


class Claim(NamedTuple):
    name: str
    estimate: Estimate
    cores: int = 1


def fit(capacity: Needs, needs: Iterable[Needs]) -> bool:
    return all(size <= capacity.get(device, math.inf) for device, size in _sum(needs).items())


class Budget:
    """Models are given by their place in `claims`."""

    def __init__(
        self, claims: Sequence[Claim], memories: Mapping[str, Memory], limit: int | None = None
    ) -> None:
        """`limit` is the operator's, for the host."""
        self._claims, self._memories, self._limit = claims, memories, limit
        self.capacity = {device: self._capacity(device) for device in memories}
        self._least = [self._least_pool(model) for model in range(len(claims))]
        self.pool_bytes = [self._most_pool(model) for model in range(len(claims))]
        for company in map(self._company, range(len(claims))):
            for model, size in self._divide(company).items():
                self.pool_bytes[model] = min(self.pool_bytes[model], size)

    def needs(self, model: int, seats: Collection[int] | None = None) -> Needs:
        """With its cores in these seats, or by default as it was launched. A model that only just
        fits alone needs all that there is."""
        needs = self.uncapped_needs(model, seats)
        return {
            device: min(size, self.capacity.get(device, size)) for device, size in needs.items()
        }

    def uncapped_needs(self, model: int, seats: Collection[int] | None = None) -> Needs:
        return self._needs(model, self.pool_bytes[model], seats)

    def groups(self) -> list[list[int]]:
        """All of the models, in groups that fit together. The first has the first model."""
        groups: list[list[int]] = []
        for model in range(len(self._claims)):
            roomy = (g for g in groups if fit(self.capacity, map(self.needs, [*g, model])))
            if group := next(roomy, None):
                group.append(model)
            else:
                groups.append([model])
        return groups

    def _capacity(self, device: str) -> int:
        free, total = self._memories[device].free, self._memories[device].total
        if device == HOST:
            return min(self._limit or free, int(HOST_SHARE * free))
        # Shares that add up to a whole GPU or less are each model's own. Others are the server's.
        shares = [
            claim.estimate.gpu_memory_utilization
            for model, claim in enumerate(self._claims)
            if device in self._needs(model, 0)
        ]
        return min(free, int(total * (sum(shares) if sum(shares) <= 1 else max(shares))))

    def _needs(self, model: int, pool_bytes: int, seats: Collection[int] | None = None) -> Needs:
        _, estimate, cores = self._claims[model]
        needs = Counter({HOST: estimate.mapped_bytes})
        for seat in range(cores) if seats is None else seats:
            for device in estimate.devices(seat):
                needs[device] += estimate.rank_bytes + pool_bytes
                needs[HOST] += estimate.host_bytes
        return needs

    def _most_pool(self, model: int) -> int:
        """A core on a GPU keeps within its own gpu_memory_utilization."""
        estimate = self._claims[model].estimate
        if estimate.first_gpu is None or estimate.is_pool_fixed:
            return estimate.wanted_pool_bytes
        own = self._memories[estimate.devices(0)[0]].total * estimate.gpu_memory_utilization
        return max(min(estimate.wanted_pool_bytes, int(own) - estimate.rank_bytes), 1)

    def _least_pool(self, model: int) -> int:
        """If even that does not fit, the model runs alone with a shorter context."""
        name, estimate, cores = self._claims[model]
        least = min(estimate.least_pool_bytes, self._most_pool(model))
        bare, with_a_byte = self._needs(model, 0), self._needs(model, 1)
        for device, size in bare.items():
            pools = with_a_byte[device] - size
            needed = size + pools * (least if estimate.is_pool_fixed else 1)
            room = most = self.capacity[device]
            if device == HOST and needed > room:  # it may take the margin, as it would by itself
                free = self._memories[HOST].free
                most = min(self._limit or free, free)
                room = max((size + most) // 2, needed)
            if needed > most:
                raise ConfigError(_never_fits(name, cores, device, needed, most, self._limit))
            least = min(least, (room - size) // pools) if pools else least
        return least

    def _company(self, model: int) -> list[int]:
        def least(each: int) -> Needs:
            return self._needs(each, self._least[each])

        company = [model]
        for other in sorted(range(len(self._claims)), key=lambda each: sum(least(each).values())):
            if other != model and fit(self.capacity, map(least, [*company, other])):
                company.append(other)
        return company

    def _divide(self, company: list[int]) -> dict[int, int]:
        """The pool of each. As on a server of one model, pools leave half of the host's spare
        memory to other programs, unless the operator has set a limit."""
        room = dict(self.capacity)
        if self._limit is None:
            room[HOST] = (room[HOST] + sum(self._needs(each, 0)[HOST] for each in company)) // 2
        settled: dict[int, int] = {}
        while rising := [each for each in company if each not in settled]:
            settled |= self._raise_pools(rising, settled, room)
        return settled

    def _raise_pools(
        self, rising: list[int], settled: dict[int, int], room: Needs
    ) -> dict[int, int]:
        """Until some device is full. Returns the pools that are on it, or all if none fills."""
        most = {each: self._most_pool(each) for each in rising}

        def pools(level: int) -> dict[int, int]:
            return {each: max(self._least[each], min(level, most[each])) for each in rising}

        def blocked(level: int) -> list[int]:
            taken = _sum(self._needs(*each) for each in (settled | pools(level)).items())
            full = {device for device, size in taken.items() if size > room[device]}
            return [each for each in rising if full & self._pool_devices(each)]

        too_high = bisect_left(range(max(most.values()) + 1), True, key=lambda n: bool(blocked(n)))
        return {each: pools(too_high - 1)[each] for each in blocked(too_high) or rising}

    def _pool_devices(self, model: int) -> set[str]:
        _, estimate, cores = self._claims[model]
        return {device for seat in range(cores) for device in estimate.devices(seat)}


def _sum(needs: Iterable[Needs]) -> Counter[str]:
    total: Counter[str] = Counter()
    for each in needs:
        total.update(each)
    return total


def _never_fits(
    name: str, cores: int, device: str, needed: int, room: int, limit: int | None
) -> str:
    if device != HOST:
        where = f"{room / 1e6:,.0f} MB of {device} are free within gpu_memory_utilization"
    elif room == limit:
        where = f"--model-memory-bytes allows {room / 1e6:,.0f} MB"
    else:
        where = f"{room / 1e6:,.0f} MB are free"
    several = cores > 1 and device == HOST
    return (
        f"{name} does not fit even alone: it needs about {needed / 1e6:,.0f} MB"
        f"{f' for its {cores} cores' * several}, and {where}. Try "
        f"{'a lower data_parallel_size, ' * several}a quantized checkpoint or a smaller model."
    )
