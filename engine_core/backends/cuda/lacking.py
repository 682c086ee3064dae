"""The features that this backend lacks. A model that needs one is refused before it is built."""

from typing import NoReturn

from engine_core.backends.interface import Feature


def refuse(feature: Feature) -> NoReturn:
    raise NotImplementedError(f"The cuda backend has no {feature}.")


class LackingOperations:
    """The operations of `Backend` that have no kernel here."""

    features: frozenset[Feature] = frozenset({Feature.EXPERT_VARIANTS, Feature.ENCODINGS})

    def new_head_matrices(self, *arguments: object, **options: object) -> NoReturn:
        refuse(Feature.LATENT_ATTENTION)

    def new_state_cache(self, *arguments: object, **options: object) -> NoReturn:
        refuse(Feature.RECURRENCES)

    def indexed_block_bytes(self, *arguments: object) -> NoReturn:
        refuse(Feature.INDEXED_ATTENTION)

    def new_indexed_cache(self, *arguments: object) -> NoReturn:
        refuse(Feature.INDEXED_ATTENTION)

    def new_ngram_cache(self, *arguments: object) -> NoReturn:
        refuse(Feature.NGRAM_EMBEDDINGS)

    def root_scores(self, *arguments: object) -> NoReturn:
        refuse(Feature.NGRAM_EMBEDDINGS)

    def grouped_norm(self, *arguments: object, **options: object) -> NoReturn:
        refuse(Feature.GATES)

    def multiply(self, *arguments: object, **options: object) -> NoReturn:
        refuse(Feature.GATES)
