// A segment of one head's context, and the fetching of one while another is worked on.
#pragma once

#include <utility>

#include "attention_plan.h"
#include "kv_layout.h"

// A tile spans at most this many panels. A panel is one block's keys, or 16 columns of the values.
constexpr int kMostPanels = 4;

template <class Element>
struct Segment {
  const Element* pages[kSegmentBlocks + kMostPanels - 1];
  int count;  // of the pages within the context
  int values_offset, value_stride;

  // Entries past the context repeat the last page, so that a tile may always read all its panels.
  Segment(const Pages<Element>& cache, const int32_t* block_ids, int head, int context, int index)
      : values_offset(cache.values_offset), value_stride(cache.value_stride) {
    const int first = index * kSegmentBlocks;
    count = std::min(kSegmentBlocks, divide_up(context, kBlockSize) - first);
    for (int i = 0; i < count; ++i) pages[i] = cache.page(block_ids[first + i], head);
    std::fill(pages + count, std::end(pages), pages[count - 1]);
  }

  const Element* values(size_t block, size_t slot) const {
    return pages[block] + values_offset + slot * value_stride;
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
  for (int block = 0; block < int(std::size(segment.pages)); ++block) {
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

// For a lone tile, which waits for memory. It goes through both halves of a segment side by side,
// in the order of their addresses, so that the processor's own prefetching joins in. A loop fetches
// as much as it reads, which keeps the pace.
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
    while (offset_ >= page_size_) {
      offset_ -= page_size_;
      page_ = std::min(page_ + 1, half_ - 1);
    }
    return streams;
  }

  INLINE void fetch_some() const {}

 private:
  const Segment<Element> segment_;
  const int half_, page_size_;
  int page_ = 0, offset_ = 0;
};

// In its place for several tiles, which have time to spare. They fetch a few lines for each 16
// steps, and so their innermost loops fetch nothing.
class RunsAhead {
 public:
  struct Run {
    const char *from, *end;
  };

  explicit RunsAhead(Run* room) : run_(room), end_(room) {}

  void add(const void* from, size_t bytes) {
    *end_++ = {static_cast<const char*>(from), static_cast<const char*>(from) + bytes};
    lines_ += divide_up(bytes, kCacheLine);
  }

  // Sets the pace at which all is fetched in about so many calls of `fetch_some`.
  void spread_over(int calls) { pace_ = divide_up(lines_, calls) * kCacheLine; }

  INLINE void fetch_some() {
    if (run_ == end_) return;
    const char *from = run_->from, *const stop = std::min(from + pace_, run_->end);
    do {
      __builtin_prefetch(from, 0, 2);
    } while ((from += kCacheLine) < stop);
    run_->from = from;
    run_ += from >= run_->end;
  }

  struct Nothing {
    INLINE void fetch(int) const {}
  };
  INLINE Nothing take(int) const { return {}; }

 private:
  Run *run_, *end_;
  int lines_ = 0, pace_ = 0;
};
