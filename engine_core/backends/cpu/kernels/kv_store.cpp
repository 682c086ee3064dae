// The norm and rotation of queries and keys, and the writing of keys and values into their pages.
#include "kv_layout.h"
#include "rotation.h"
#include "rounding.h"

namespace {

// A row of the rope table is `half` cosines, then as many sines.
void rotate_halves(float* head, const float* rope, int half) {
  for (int i = 0; i < half; i += kWidth) {
    const int count = half - i;
    const Floats cosine = load_first(rope + i, count), sine = load_first(rope + half + i, count);
    const Floats low = load_first(head + i, count), high = load_first(head + half + i, count);
    store_first(head + i, low * cosine - high * sine, count);
    store_first(head + half + i, high * cosine + low * sine, count);
  }
}

void rotate_interleaved(float* head, const float* rope, int half) {
  for (int i = 0; i < half; ++i) {
    const float cosine = rope[i], sine = rope[half + i], low = head[2 * i], high = head[2 * i + 1];
    head[2 * i] = low * cosine - high * sine;
    head[2 * i + 1] = high * cosine + low * sine;
  }
}

// A row's cosines and sines. If its pairs have positions of their own, they go into `gathered`.
const float* angles(const Rotation& rotation, const Batch& batch, int row, float* gathered) {
  const Rows table = rotation.table;
  if (!rotation.axes || !batch.rope_positions) return table[batch.positions[row]];
  for (int i = 0, half = table.width / 2; i < half; ++i) {
    const float* const source = table[batch.rope_positions[row * kRopeAxes + rotation.axes[i]]];
    gathered[i] = source[i];
    gathered[half + i] = source[half + i];
  }
  return gathered;
}

class Turning {
 public:
  Turning(Pool& pool, const KvCache& cache, const Batch& batch, const Rotation& rotation,
          const HeadNorm& norm)
      : batch_(batch),
        rotation_(rotation),
        norm_(norm),
        dim_(cache.head_dim),
        width_(rotation.table.width),
        start_(cache.latent ? dim_ - width_ : 0),
        gathered_{pool.scratch.take<float>(size_t(batch.rows) * width_), batch.rows, width_} {}

  // Norms and rotates a row's heads, which are queries up to `keys`.
  void turn(int row, float* head, const float* keys, const float* end) const {
    const float* const rope = angles(rotation_, batch_, row, gathered_[row]);
    for (; head < end; head += dim_) {
      const float* const gain = head < keys ? norm_.query_gain : norm_.key_gain;
      if (gain) rms_norm_row(head, dim_, gain, norm_.epsilon, false, head);
      if (rotation_.interleaved) {
        rotate_interleaved(head + start_, rope, width_ / 2);
      } else {
        rotate_halves(head + start_, rope, width_ / 2);
      }
      if (!rotation_.query_scales || head >= keys) continue;
      const float scale = rotation_.query_scales[batch_.positions[row]];
      for (int i = 0; i < dim_; i += kWidth) {
        store_first(head + i, load_first(head + i, dim_ - i) * scale, dim_ - i);
      }
    }
  }

 private:
  const Batch& batch_;
  const Rotation& rotation_;
  const HeadNorm& norm_;
  const int dim_, width_, start_;
  const Rows gathered_;
};

template <class Element>
void store_head(const Pages<Element>& pages, Element* page, int slot, const float* key,
                const float* value, float*) {
  if (!pages.latent) store_column(key, pages.head_dim, page + slot, kBlockSize);
  Element* const values = page + pages.values_offset + slot * pages.value_stride;
  for (int i = 0; i < pages.value_stride; i += kWidth) {
    narrow(values + i, load_first(value + i, pages.head_dim - i));
  }
}

// Rotates a key or a value into `room`, and returns the least scale by which it fits 8 bits.
// That is NaN if a number is not finite.
Brain rotate_and_measure(const Pages<int8_t>& pages, const float* head, float* room) {
  const int padded = pages.value_stride;
  for (int i = 0; i < padded; i += kWidth) {
    store(room + i, load_first(head + i, pages.head_dim - i));
  }
  rotate(room, padded, pages.rotation());
  Ints broken = {};
  const float peak = max_over(padded, [&](int i) {
    const Floats size = magnitude(load(room + i));
    broken |= ~(size < kInfinity);
    return size;
  });
  const float scale = std::max(peak, 1e-10f) / 127;  // even zeros need one to divide by
  return {uint16_t(any(broken) ? 0x7fc0 : (read<uint32_t>(&scale) + 0xffff) >> 16)};
}

// Calls put(first, codes) for each 16 of a head's numbers.
template <class Put>
void round_head(const Pages<int8_t>& pages, const float* head, int8_t* scale_place, float* room,
                Put put) {
  const Brain scale = rotate_and_measure(pages, head, room);
  const uint32_t bits = uint32_t(scale.bits) << 16;
  const float factor = 1 / read<float>(&bits);
  write(scale_place, scale);
  for (int first = 0; first < pages.value_stride; first += kLanes) {
    int8_t codes[kLanes] = {};  // which stay 0 for NaN, whose bits differ by processor
    if (factor == factor) round_all<kLanes>(room + first, factor, codes);
    put(first, codes);
  }
}

void store_head(const Pages<int8_t>& pages, int8_t* page, int slot, const float* key,
                const float* value, float* room) {
  int8_t* const scale = page + pages.scales_offset + slot * sizeof(Brain);
  round_head(pages, key, scale, room, [&](int first, const int8_t* codes) {
    const int count = std::min(kLanes, pages.head_dim - first);
    for (int i = 0; i < count; ++i) page[(first + i) * kBlockSize + slot] = codes[i];
  });
  int8_t* const values = page + pages.values_offset + slot * pages.value_stride;
  round_head(pages, value, scale + kBlockSize * sizeof(Brain), room,
             [&](int first, const int8_t* codes) { std::copy_n(codes, kLanes, values + first); });
}

}  // namespace

size_t kv_block_bytes(const KvCache& cache) {
  return with_pages(cache, [](const auto& pages) {
    return sizeof(*pages.page(0, 0)) * pages.page_size * pages.heads;
  });
}

void rope_and_store(Pool& pool, const KvCache& cache, const Batch& batch, const Rotation& rotation,
                    const HeadNorm& norm, Rows qkv) {
  const int dim = cache.head_dim, kv_width = cache.heads * dim, stored = cache.stored_width();
  const Turning turning(pool, cache, batch, rotation, norm);
  const int room = cache.format == Format::kInt8 ? round_up(dim, kStripWidth) : 0;
  const Rows rooms{pool.between_products.take<float>(size_t(batch.rows) * room), batch.rows, room};
  const auto store_row = [&](int row) {
    float *const keys = qkv[row] + qkv.width - stored, *const values = keys + stored - kv_width;
    const float* const next_keys = keys + (row + 1 < batch.rows ? qkv.stride : 0);
    for (int i = 0; i < stored; i += kLanes) __builtin_prefetch(next_keys + i);
    turning.turn(row, qkv[row], keys, keys + kv_width);
    for (int i = 0; norm.values && i < kv_width; i += dim) {
      rms_norm_row(values + i, cache.value_dim(), nullptr, norm.epsilon, false, values + i);
    }
    const int position = batch.positions[row];
    const int block = block_ids_of(batch, row)[position / kBlockSize];
    with_pages(cache, [&](const auto& pages) {
      for (int head = 0; head < cache.heads; ++head) {
        store_head(pages, pages.page(block, head), position % kBlockSize, keys + head * dim,
                   values + head * dim, rooms[row]);
      }
    });
  };
  // Every token of a block writes to every cache line of its keys, so one thread stores them all.
  const auto continues_block = [&](int row) {
    return 0 < row && row < batch.rows && batch.positions[row] % kBlockSize != 0 &&
           batch.positions[row] == batch.positions[row - 1] + 1;
  };
  for_each_row(pool, batch.rows, [&](int row) {
    if (continues_block(row)) return;
    store_row(row);
    while (continues_block(++row)) store_row(row);
  });
}

void rope_queries(Pool& pool, const KvCache& cache, const Batch& batch, const Rotation& rotation,
                  const HeadNorm& norm, Rows queries) {
  const Turning turning(pool, cache, batch, rotation, norm);
  for_each_row(pool, batch.rows, [&](int row) {
    float* const end = queries[row] + queries.width;
    turning.turn(row, queries[row], end, end);
  });
}
