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
