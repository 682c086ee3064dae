// A segment of one head's context, and the fetching of one while another is worked on.
#pragma once

#include <utility>

#include "kv_layout.h"

constexpr int kSegment = 256;
constexpr int kSegmentBlocks = kSegment / kBlockSize;

template <class Element>
struct Segment {
  const Element* pages[kSegmentBlocks];
  int count;  // of the pages within the context

  // Entries past the context repeat the last page, so that a tile may always read two.
  Segment(const Pages<Element>& cache, const int32_t* block_ids, int head, int context, int index) {
    const int first = index * kSegmentBlocks;
    count = std::min(kSegmentBlocks, divide_up(context, kBlockSize) - first);
    for (int i = 0; i < kSegmentBlocks; ++i) {
      pages[i] = cache.page(block_ids[first + std::min(i, count - 1)], head);
    }
  }
};

// The first or the second halves of two vectors, lane by lane in turn.
template <int Half, class Vector, int... Lane>
INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
  constexpr int kCount = sizeof...(Lane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Half * kCount / 2 + Lane / 2 + Lane % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, Vector{(Half * kCount / 2 + Lane / 2 + Lane % 2 * kCount)...});
#endif
}

// Transposes a square whose side is 16 bytes.
template <class Element>
INLINE void transpose(const Element* from, int from_stride, Element* to, int to_stride) {
  using Bits = std::conditional_t<sizeof(Element) == 2, uint16_t, uint32_t>;
  typedef Bits Line __attribute__((vector_size(16)));
  constexpr int kSide = 16 / sizeof(Element);
  constexpr auto kEach = std::make_integer_sequence<int, kSide>();
  Line lines[kSide], mixed[kSide];
  UNROLL for (int i = 0; i < kSide; ++i) std::memcpy(&lines[i], from + i * from_stride, 16);
  UNROLL for (int round = 1; round < kSide; round *= 2) {
    UNROLL for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = interleave<0>(lines[i], lines[kSide / 2 + i], kEach);
      mixed[2 * i + 1] = interleave<1>(lines[i], lines[kSide / 2 + i], kEach);
    }
    UNROLL for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
  }
  UNROLL for (int i = 0; i < kSide; ++i) std::memcpy(to + i * to_stride, &lines[i], 16);
}

// A latent cache's pages are laid out as values. This lays a copy of them out as keys, in `room`,
// which holds a segment.
template <class Element>
Segment<Element> as_keys(const Pages<Element>& cache, Segment<Element> segment, Element* room) {
  constexpr int kSide = 16 / sizeof(Element);
  const int stride = cache.value_stride;
  for (int block = 0; block < segment.count; ++block) {
    const Element* const from = segment.pages[block];
    Element* const to = room + block * cache.page_size;
    for (int d = 0; d < cache.head_dim; d += kSide) {
      UNROLL for (int slot = 0; slot < kBlockSize; slot += kSide) {
        transpose(from + slot * stride + d, stride, to + d * kBlockSize + slot, kBlockSize);
      }
    }
  }
  for (int block = 0; block < kSegmentBlocks; ++block) {
    segment.pages[block] = room + std::min(block, segment.count - 1) * cache.page_size;
  }
  return segment;
}

// Two places in memory, which are fetched from in turn.
template <class Element>
struct Streams {
  const Element *one, *other;

  INLINE void fetch(int count) {
    UNROLL for (int i = 0; i < count; i += kCacheLine / sizeof(Element)) {
      __builtin_prefetch(one + i, 0, 2);
    }
    one = std::exchange(other, one + count);
  }
};

// Goes through both halves of a segment side by side, in the order of their addresses, so that the
// processor's own prefetching joins in. A loop fetches as much as it reads, which keeps the pace.
template <class Element>
class SegmentAhead {
 public:
  SegmentAhead(const Pages<Element>& cache, const Segment<Element>& segment)
      : segment_(segment), half_(divide_up(segment.count, 2)), page_size_(cache.page_size) {}

  // Where to fetch the next `count` elements. Once all is fetched, it stays on the last pages.
  INLINE Streams<Element> take(int count) {
    const Streams<Element> streams{segment_.pages[page_] + offset_,
                                   segment_.pages[half_ + page_] + offset_};
    offset_ += count / 2;
    if (offset_ >= page_size_) {
      offset_ -= page_size_;
      page_ = std::min(page_ + 1, half_ - 1);
    }
    return streams;
  }

 private:
  const Segment<Element> segment_;
  const int half_, page_size_;
  int page_ = 0, offset_ = 0;
};
