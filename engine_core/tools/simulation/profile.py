"""What the simulator knows of a core: its speed and sizes. Each field is also a flag."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from engine_core.kv_cache.layout import CacheGroup, Footprint, num_tables
from engine_core.proto.errors import ConfigError
from engine_core.scheduling.step_time import StepLoad

MAX_CONTEXT = 2**24
MAX_PROFILE_BYTES = 2**16
MIN_STEP_SECONDS = 1e-6


def _cost(description: str) -> Meta:
    return Meta(ge=0, le=1e6, description=description)


def _size(description: str, most: int = 2**40) -> Meta:
    return Meta(ge=1, le=most, description=description)


def _pages(description: str, most: int = 2**8) -> Meta:
    return Meta(ge=0, le=most, description=description)


class CoreProfile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    step_fixed_ms: Annotated[float, _cost("what any step takes")] = 0.0
    step_token_ms: Annotated[float, _cost("more for each token computed")] = 0.0
    step_min_tokens: Annotated[int, _size("a step of fewer tokens pays for this many")] = 1
    step_sample_ms: Annotated[float, _cost("more for each token picked")] = 0.0
    step_pair_ms: Annotated[float, _cost("more for each query and key that attention pairs")] = 0.0
    step_context_ms: Annotated[float, _cost("more for each token read from the KV cache")] = 0.0
    step_jitter: Annotated[
        float, Meta(ge=0, le=1, description="the standard deviation of a step's time, as a share")
    ] = 0.0
    max_num_seqs: Annotated[int, _size("the most sequences that run at once")] = 64
    max_num_batched_tokens: Annotated[int, _size("the most tokens computed in one step")] = 512
    max_model_len: Annotated[int, _size("the context, if the pool holds it", MAX_CONTEXT)] = 2**17
    kv_cache_tokens: Annotated[int, _size("the size of the KV pool")] = 2**18
    block_size: Annotated[int, _size("tokens in a block of the pool")] = 16
    full_pages: Annotated[int, _pages("pages in a block of the layers that keep every token")] = 1
    window_pages: Annotated[int, _pages("pages in a block of the layers with a window")] = 0
    sliding_window: Annotated[int, _size("the tokens that those layers keep")] = 4096
    state_pages: Annotated[int, _pages("pages in a sequence's recurrent state", 2**16)] = 0
    enable_prefix_caching: Annotated[bool, Meta(description="reuse a prefix seen before")] = True

    def step_seconds(self, load: StepLoad) -> float:
        tokens = self.step_token_ms * max(load.tokens, self.step_min_tokens)
        attention = self.step_pair_ms * load.pairs + self.step_context_ms * load.context
        return (self.step_fixed_ms + tokens + self.step_sample_ms * load.samples + attention) / 1e3

    @property
    def is_timed(self) -> bool:
        """Whether every step takes long enough for a clock to show it."""
        return self.step_seconds(StepLoad(1, 0, 1, 1)) >= MIN_STEP_SECONDS

    @property
    def num_blocks(self) -> int:
        return self.kv_cache_tokens // self.block_size

    @property
    def footprint(self) -> Footprint:
        kinds = (
            CacheGroup("full", self.full_pages),
            CacheGroup("window", self.window_pages, self.sliding_window),
            CacheGroup("state", self.state_pages),
        )
        groups = tuple(group for group in kinds if group.pages) or (CacheGroup("full"),)
        return Footprint(groups, self.block_size, self.max_num_batched_tokens)

    @property
    def num_pages(self) -> int:
        return self.num_blocks * max(num_tables(self.footprint.groups), 1)

    @property
    def context(self) -> int:
        """`max_model_len`, limited to what the KV pool holds, as in a real core."""
        return self.footprint.longest(self.num_pages, self.max_model_len)


def read_profile(path: Path) -> CoreProfile:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return msgspec.json.decode(file.read(MAX_PROFILE_BYTES), type=CoreProfile)
    except OSError as error:
        raise ConfigError(f"Cannot read the profile {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        problem = str(error).replace("$.", "")
        raise ConfigError(
            f"{path} is not a core's profile: {problem}. --save-profile writes one, as UTF-8 JSON."
        ) from None
