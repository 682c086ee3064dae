// The instructions of AMX, as Intel's manual defines them. Where one would fault, the process ends.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "../controls.h"
#include "../simd.h"

struct TileState {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
  uint8_t tiles[8][16][64];
};
inline thread_local TileState state;  // as on the processor, each thread has its own

inline void demand(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", otherwise);
  std::abort();
}

inline void demand_configured(int tile) {
  demand(state.palette == 1 && tile < 8 && state.rows[tile], "a tile is not configured");
  demand(state.row_bytes[tile] % 4 == 0, "a row is not whole words");
}

inline void configure_tiles(const void* configuration) {
  demand(!state.palette, "(the kernels' own rule) the tiles were not released");
  std::memcpy(&state, configuration, 64);
  demand(state.palette == 1 && !state.start_row, "a wrong palette or first row");
  for (uint8_t byte : state.reserved) demand(!byte, "a reserved byte is set");
  for (int i = 0; i < 16; ++i) {
    const int rows = state.rows[i], bytes = state.row_bytes[i];
    demand(rows <= (i < 8 ? 16 : 0) && bytes <= 64 && !rows == !bytes, "an impossible shape");
  }
}

inline void release_tiles() { state = {}; }

template <int Tile>
void zero_tile() {
  demand_configured(Tile);
  std::memset(state.tiles[Tile], 0, sizeof state.tiles[Tile]);
}

template <int Tile>
void load_tile(const void* from) {
  zero_tile<Tile>();
  for (int r = 0; r < state.rows[Tile]; ++r) {
    std::memcpy(state.tiles[Tile][r], static_cast<const char*>(from) + 64 * r,
                state.row_bytes[Tile]);
  }
}

template <int Tile>
void save_tile(void* to) {
  demand_configured(Tile);
  for (int r = 0; r < state.rows[Tile]; ++r) {
    std::memcpy(static_cast<char*>(to) + 64 * r, state.tiles[Tile][r], state.row_bytes[Tile]);
  }
}

inline void multiply_tiles(int sums, int left, bool left_signed, int right, bool right_signed) {
  TileState& own = state;
  for (int tile : {sums, left, right}) demand_configured(tile);
  demand(sums != left && left != right && right != sums, "a tile is named twice");
  demand(own.rows[sums] == own.rows[left] && own.row_bytes[sums] == own.row_bytes[right] &&
             own.row_bytes[left] == 4 * own.rows[right],
         "the shapes do not fit");
  used = 1;
  const int left_bias = left_signed || faulty ? 128 : 0;
  const int right_bias = right_signed || faulty ? 128 : 0;
  for (int r = 0; r < own.rows[sums]; ++r) {
    for (int at = 0; at < own.row_bytes[sums]; at += 4) {
      uint32_t sum = read<uint32_t>(own.tiles[sums][r] + at);
      for (int k = 0; k < own.row_bytes[left]; ++k) {
        sum += ((own.tiles[left][r][k] ^ left_bias) - left_bias) *
               ((own.tiles[right][k / 4][at + k % 4] ^ right_bias) - right_bias);
      }
      write(own.tiles[sums][r] + at, sum);
    }
  }
}

template <int Sums, int Left, bool LeftSigned, int Right, bool RightSigned>
void add_tile_product() {
  multiply_tiles(Sums, Left, LeftSigned, Right, RightSigned);
}
