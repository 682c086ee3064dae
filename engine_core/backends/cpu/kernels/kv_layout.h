// Where keys and values lie in one layer's pool.
//
// For each block and each head there is a page. It holds the keys transposed, [head_dim][16 slots],
// which makes them a panel, and then the values, [16 slots][head_dim rounded up to a strip].
// A latent cache's page holds the keys alone, laid out as values.
//
// In an 8-bit cache each key and each value is rotated, and then rounded to multiples of a scale of
// its own. The page ends with those scales in bfloat16: the 16 keys', and then the 16 values'.
//
// Consecutive blocks make a shelf, in which each head's pages lie end to end. A prompt mostly gets
// consecutive blocks, so attention reads long stretches, which a processor prefetches far better.
// There are no shelves where layers of other shapes share the memory.
#pragma once

#include "kernels.h"
#include "tile.h"
#include "vector_math.h"

static_assert(kBlockSize == kLanes);

constexpr int kShelfBlocks = 16;

template <class Element>
struct Pages : KvCache {
  static constexpr bool kScaled = std::is_same_v<Element, int8_t>;

  int value_stride, values_offset, scales_offset, page_size;

  Pages(const KvCache& cache, Element*)
      : KvCache(cache),
        value_stride(round_up(head_dim, kStripWidth)),
        values_offset(latent ? 0 : head_dim * kBlockSize),
        scales_offset(values_offset + kBlockSize * value_stride),
        page_size(scales_offset + (kScaled ? 2 * kBlockSize * sizeof(Brain) : 0)) {}

  // The size of the Hadamard rotation, which spreads a head's few large channels over the rest.
  int rotation() const { return head_dim & -head_dim; }

  Element* page(int block, int head) const {
    const int shelf = shelved ? kShelfBlocks : 1, first = block & -shelf;
    const size_t index = head * std::min(shelf, blocks - first) + (block - first);
    return reinterpret_cast<Element*>(data + first * block_stride) + index * page_size;
  }
};

// The block table of the sequence that a row belongs to.
inline const int32_t* block_ids_of(const Batch& batch, int row) {
  const int32_t* const ends = batch.row_starts + 1;
  const auto sequence = std::upper_bound(ends, ends + batch.sequences, row) - ends;
  return batch.block_ids + batch.block_starts[sequence];
}

template <class Body>
auto with_float_pages(const KvCache& cache, Body body) {
  if (cache.format == Format::kFloat16) return body(Pages(cache, static_cast<Half*>(nullptr)));
  return body(Pages(cache, static_cast<float*>(nullptr)));
}

template <class Body>
auto with_pages(const KvCache& cache, Body body) {
  if (cache.format == Format::kInt8) return body(Pages(cache, static_cast<int8_t*>(nullptr)));
  return with_float_pages(cache, body);
}

// What would round to infinity is stored as NaN, which reaches every query that sees the token.
// An infinite key might not: a score of minus infinity only makes attention skip the token.
template <class Element>
INLINE void narrow(Element* to, Floats x) {
  constexpr float kOverflow = sizeof(Element) == sizeof(Half) ? 65520.0f : kInfinity;
  store(to, magnitude(x) < kOverflow ? x : splat(std::numeric_limits<float>::quiet_NaN()));
}

// Narrows `count` values into places that are `stride` apart.
template <class Element>
INLINE void store_column(const float* from, int count, Element* to, int stride) {
  for (int i = 0; i < count; i += kWidth, to += kWidth * stride) {
    Element lanes[kWidth];
    narrow(lanes, load_first(from + i, count - i));
    UNROLL for (int lane = 0; lane < kWidth; ++lane) {
      if (i + lane < count) to[lane * stride] = lanes[lane];
    }
  }
}
