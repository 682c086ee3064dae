"""A script that tries the grammar on its standard input, in a process that may die of it.

llguidance overflows its stack on a long chain of references, and its own limits let some regexes
run for minutes. In the core, either would hurt every request. Only a crash or a kill counts here:
an ordinary error is left for the core's own compilation to describe.
"""

import resource
import sys

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 2
STACK_BYTES = 2**20  # well under what the core's threads have
TRIAL_TOKENS = 64


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, STACK_BYTES))
    grammar = sys.stdin.buffer.read().decode()
    LLMatcher.validate_grammar(grammar)  # with no tokenizer, it gets past special tokens
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    for _ in range(TRIAL_TOKENS):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_stopped():
            break
        matcher.consume_token((allowed & -allowed).bit_length() - 1)


if __name__ == "__main__":
    main()
