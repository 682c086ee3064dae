// Turns Python objects into the kernels' arguments, checking every size on the way, so that a
// mistake in Python raises an exception and never touches memory that it should not.
#pragma once

#include <Python.h>

#include <algorithm>
#include <climits>
#include <deque>
#include <stdexcept>
#include <type_traits>

#include "kernels.h"
#include "packing.h"

// Thrown when Python's error indicator is already set.
struct PythonError {};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

template <class... Targets>
void parse(PyObject* tuple, const char* format, Targets*... targets) {
  if (!PyArg_ParseTuple(tuple, format, targets...)) throw PythonError{};
}

template <class Parse>
auto parse_each(PyObject* tuple, Parse parse_one) {
  require(PyTuple_Check(tuple), "a tuple is needed");
  std::vector<decltype(parse_one(tuple))> items;
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); ++i) {
    items.push_back(parse_one(PyTuple_GetItem(tuple, i)));
  }
  return items;
}

inline Activation known_activation(int number) {
  require(number >= 0 && number < int(Activation::kCount), "unknown activation");
  return Activation(number);
}

// From (parts, inputs, gated), where each part is (outputs, a Format or a Layout). It has no data.
Matrix describe_matrix(PyObject* parts, int inputs, bool gated, const Extensions& extensions);

// Keeps the arrays that it was shown alive and in place. Destroy it only with the GIL held.
class Arrays {
 public:
  Extensions extensions;  // for the matrices

  Arrays() = default;
  Arrays(const Arrays&) = delete;
  ~Arrays() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  // A contiguous array of one or two dimensions. One dimension makes one row.
  template <class T>
  Table<T> table(PyObject* array) {
    const Py_buffer& view = hold(array, std::is_const_v<T> ? PyBUF_ND : PyBUF_ND | PyBUF_WRITABLE);
    require(view.itemsize == sizeof(T), "an array has the wrong type");
    require(view.ndim == 1 || view.ndim == 2, "an array must have one or two dimensions");
    const Py_ssize_t rows = view.ndim == 2 ? view.shape[0] : 1, width = view.shape[view.ndim - 1];
    require(rows <= INT_MAX && width <= INT_MAX, "an array is too large");
    return {static_cast<T*>(view.buf), int(rows), int(width)};
  }

  template <class T>
  T* vector(PyObject* array, int length) {
    const Table<T> found = table<T>(array);
    require(found.rows == 1 && found.width == length, "a vector has the wrong length");
    return found.data;
  }

  template <class T>
  T* optional_vector(PyObject* array, int length) {
    return array == Py_None ? nullptr : vector<T>(array, length);
  }

  // Floats whose rows may lie apart.
  Rows rows(PyObject* array) {
    const Py_buffer& view = hold(array, PyBUF_STRIDES | PyBUF_WRITABLE);
    require(view.itemsize == sizeof(float), "an array has the wrong type");
    require(view.ndim == 2, "rows must have two dimensions");
    const Py_ssize_t rows = view.shape[0], width = view.shape[1];
    const Py_ssize_t bytes = rows > 1 ? view.strides[0] : width * 4;
    require(rows <= INT_MAX && width <= INT_MAX && bytes <= INT_MAX, "an array is too large");
    require(width > 0 && (width == 1 || view.strides[1] == 4) && bytes >= width * 4 && !(bytes % 4),
            "a row's values must be adjacent");
    return {static_cast<float*>(view.buf), int(rows), int(width), int(bytes / 4)};
  }

  Rows rows(PyObject* array, int rows, int width) {
    const Rows found = this->rows(array);
    require(found.rows == rows && found.width == width, "an array has the wrong shape");
    return found;
  }

  // From (memory, parts, inputs, gated, activation, clamp).
  Matrix matrix(PyObject* tuple) {
    PyObject *memory, *parts;
    int inputs, gated, activation;
    Clamp clamp;
    parse(tuple, "OOipi(ff)", &memory, &parts, &inputs, &gated, &activation, &clamp.limit,
          &clamp.alpha);
    require(gated || clamp.limit == 0, "only a gated matrix has a clamp");
    Matrix matrix = describe_matrix(parts, inputs, gated, extensions);
    matrix.data = bytes(memory, matrix.bytes);
    matrix.activation = known_activation(activation);
    matrix.clamp = clamp;
    return matrix;
  }

  // From (memory, format, count, depth).
  Panels panels(PyObject* tuple) {
    PyObject* memory;
    int format, count, depth;
    parse(tuple, "Oiii", &memory, &format, &count, &depth);
    require(format >= 0 && format < int(Format::kInt8), "an adapter must hold floats");
    require(count > 0 && depth > 0, "an update has an impossible shape");
    Panels panels{nullptr, Format(format), count, depth};
    panels.data = bytes(memory, count * panels.panel_bytes());
    return panels;
  }

  // From (KvPlace, format, heads, head_dim, latent).
  KvCache kv_cache(PyObject* tuple) {
    PyObject* place;
    int format, heads, head_dim, latent;
    parse(tuple, "Oiiii", &place, &format, &heads, &head_dim, &latent);
    return placed(describe_kv_cache(format, heads, head_dim, latent), place);
  }

  // From a StatePlace.
  StateCache state_cache(PyObject* place) {
    PyObject *memory, *pieces;
    int floats;
    parse(place, "OOi", &memory, &pieces, &floats);
    StateCache cache{table<std::byte>(memory), table<const int32_t>(pieces), 0, floats, 0};
    require(cache.spots.width == 2 && floats > 0 && cache.memory.width % 4 == 0,
            "a state has an impossible shape");
    for (; cache.pieces < cache.spots.rows; ++cache.pieces) {
      const int page = cache.spots[cache.pieces][0], offset = cache.spots[cache.pieces][1];
      require(page >= 0 && offset >= 0 && offset % 4 == 0 &&
                  offset + 4 * int64_t(floats) <= cache.memory.width,
              "a state does not fit its pages");
      cache.last_page = std::max(cache.last_page, page);
    }
    return cache;
  }

  static KvCache describe_kv_cache(int format, int heads, int head_dim, int latent) {
    require(Format(format) == Format::kFloat32 || Format(format) == Format::kFloat16 ||
                (Format(format) == Format::kInt8 && !latent),
            "unknown KV format");
    require(heads > 0 && head_dim > 0 && latent >= 0 && latent <= head_dim,
            "a KV cache has an impossible shape");
    return {nullptr, Format(format), 1, heads, head_dim, latent};
  }

 private:
  KvCache placed(KvCache cache, PyObject* place) {
    PyObject *memory, *start;
    parse(place, "OiO", &memory, &cache.table, &start);
    const auto pages = table<std::byte>(memory);
    cache.shelved = start == Py_None;
    const long offset = cache.shelved ? 0 : PyLong_AsLong(start);
    if (PyErr_Occurred()) throw PythonError{};
    require(cache.table >= 0 && offset >= 0 && offset % 4 == 0 && pages.width % 4 == 0 &&
                offset + kv_block_bytes(cache) <= size_t(pages.width),
            "a KV cache does not fit its pages");
    cache.data = pages.data + offset;
    cache.blocks = pages.rows;
    cache.block_stride = pages.width;
    return cache;
  }

  const Py_buffer& hold(PyObject* array, int flags) {
    if (PyObject_GetBuffer(array, &views_.emplace_back(), flags) < 0) throw PythonError{};
    return views_.back();
  }

  std::byte* bytes(PyObject* array, size_t size) {
    const Py_buffer& view = hold(array, PyBUF_WRITABLE);
    require(size_t(view.len) >= size, "a buffer is too small");
    return static_cast<std::byte*>(view.buf);
  }

  std::deque<Py_buffer> views_;
};

// A batch whose structure is sound, with the highest indices in it for each operation to check.
struct CheckedBatch : Batch {
  uint32_t last_token_id = 0, last_position = 0, last_rope_position = 0;

  CheckedBatch() : Batch{} {}

  // From Batch's fields, in order.
  CheckedBatch(Arrays& arrays, PyObject* tuple) : Batch{} {
    PyObject *fields[8], *moves;
    parse(tuple, "OOOOOOOOO", fields, fields + 1, fields + 2, fields + 3, fields + 4, &moves,
          fields + 5, fields + 6, fields + 7);
    const auto tokens = arrays.table<const int32_t>(fields[0]);
    const auto blocks = arrays.table<const int32_t>(fields[3]);
    const auto tables = arrays.table<const int32_t>(fields[4]);
    const auto starts = arrays.table<const int32_t>(fields[2]);
    require(tokens.rows == 1 && blocks.rows == 1 && tables.rows == 1 && starts.rows == 1,
            "a batch holds only vectors");
    rows = tokens.width;
    sequences = starts.width - 1;
    require(sequences >= 0 && tables.width % std::max(sequences, 1) == 0,
            "every sequence needs the same tables");
    block_count_ = blocks.width;
    last_blocks_.assign(sequences ? tables.width / sequences : 0, kUnchecked);
    token_ids = tokens.data;
    positions = arrays.vector<const int32_t>(fields[1], rows);
    row_starts = starts.data;
    block_ids = blocks.data;
    block_starts = tables.data;
    require(row_starts[0] == 0 && row_starts[sequences] == rows, "row_starts must span the rows");
    last_seen = arrays.optional_vector<const int32_t>(fields[7], rows);
    for (int sequence = 0; sequence < sequences; ++sequence) check(sequence);
    if (moves != Py_None) check_moves(arrays, moves);
    adapter_slots = arrays.optional_vector<const int32_t>(fields[5], sequences);
    if (fields[6] != Py_None) check_rope_positions(arrays.table<const int32_t>(fields[6]));
  }

  // With the block table of this cache alone.
  Batch for_cache(const KvCache& cache) const {
    Batch own = *this;
    if (!sequences) return own;
    require(size_t(cache.table) < last_blocks_.size(), "the batch lacks a block table");
    own.block_starts += size_t(cache.table) * sequences;
    int64_t& last = last_blocks_[cache.table];
    if (last == kUnchecked) last = last_block(own.block_starts);
    require(last < cache.blocks, "a block id is out of range");
    return own;
  }

  void check_states(const StateCache& cache) const {
    require(state_reads, "the batch has no states");
    require(cache.last_page < state_pages.width && last_state_page_ < uint32_t(cache.memory.rows),
            "a state's page is out of range");
  }

 private:
  static constexpr int64_t kUnchecked = -1;

  void check_moves(Arrays& arrays, PyObject* tuple) {
    PyObject *pages, *reads, *writes;
    parse(tuple, "OOO", &pages, &reads, &writes);
    state_pages = arrays.table<const int32_t>(pages);
    state_reads = arrays.vector<const int32_t>(reads, sequences);
    state_writes = arrays.vector<const int32_t>(writes, rows);
    const auto known = [&](int slot) { return slot >= -1 && slot < state_pages.rows; };
    require(std::all_of(state_reads, state_reads + sequences, known) &&
                std::all_of(state_writes, state_writes + rows, known),
            "a state's slot is out of range");
    for (const int32_t* page = state_pages[0]; page < state_pages[state_pages.rows]; ++page) {
      last_state_page_ = std::max(last_state_page_, uint32_t(*page));
    }
  }

  // The maxima are unsigned, so that a negative index is a huge one.
  void check_rope_positions(Table<const int32_t> table) {
    require(table.rows == rows && table.width == kRopeAxes, "rope_positions has the wrong shape");
    rope_positions = table.data;
    for (const int32_t* position = table[0]; position < table[rows]; ++position) {
      last_rope_position = std::max(last_rope_position, uint32_t(*position));
    }
  }

  void check(int sequence) {
    const int first = row_starts[sequence], end = row_starts[sequence + 1];
    require(first < end && end <= rows, "every sequence needs a row");
    require(positions[first] >= 0, "a position is negative");
    for (int row = first; row < end; ++row) {
      require(positions[row] == int64_t(positions[first]) + row - first,
              "positions must be consecutive");
      last_token_id = std::max(last_token_id, uint32_t(token_ids[row]));
      require(
          !last_seen || (last_seen[row] >= positions[row] &&
                         last_seen[row] <= (row + 1 < end ? last_seen[row + 1] : positions[row])),
          "last_seen is out of range");
    }
    last_position = std::max(last_position, uint32_t(positions[end - 1]));
  }

  uint32_t last_block(const int32_t* starts) const {
    uint32_t last = 0;
    for (int sequence = 0; sequence < sequences; ++sequence) {
      const int table = starts[sequence];
      const int used = positions[row_starts[sequence + 1] - 1] / kBlockSize + 1;
      require(table >= 0 && used <= block_count_ - table, "a block table is too short");
      for (int i = 0; i < used; ++i) last = std::max(last, uint32_t(block_ids[table + i]));
    }
    return last;
  }

  int block_count_ = 0;
  uint32_t last_state_page_ = 0;
  mutable std::vector<int64_t> last_blocks_;  // by table, found when it is first used
};

inline void check_rows(const CheckedBatch& batch, Rows rows) {
  require(batch.rows <= rows.rows, "the batch has too many rows");
}
