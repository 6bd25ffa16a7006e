// How the decode kernel finds the pages of its tiles, and how it reads those that have 8 bits.
#pragma once

#include "cuda/attention/decode/plan.cuh"
#include "cuda/primitives/tile.cuh"

namespace ts::cuda {

#if __CUDA_ARCH__ >= 800
// Lane l of each warp holds the table's entry for rows 16 l to 16 l + 15 of a tile, if any of them
// is seen. The table is read a turn before its tile is fetched.
template <int kKeys, class Split>
class TilePages {
 public:
  bool lacks_one = false;

  TS_DEVICE TilePages(const AttentionProblem& p, const Split& split) : p_(p), split_(split) {
    if (split.is_paged()) next_ = read(split.first_key);
  }

  // Moves on to the tile at `key`.
  TS_DEVICE void advance(int key) {
    pages_ = p_.table.has_page(next_) ? int(next_) : -1;
    lacks_one |= pages_ < 0 && is_needed(key);
    next_ = read(key + kKeys);
  }

  // For the whole warp. -1 for none.
  TS_DEVICE int of_row(int row) const {
    return __shfl_sync(kFullWarp, pages_, row / kLeastPageSize);
  }

 private:
  TS_DEVICE bool is_needed(int key) const {
    const int first = key + lane_id() * kLeastPageSize;
    return first < min(split_.end_key, key + kKeys) &&
           first + kLeastPageSize > split_.first_seen_key();
  }

  TS_DEVICE int64_t read(int key) const {
    const unsigned first = key + lane_id() * kLeastPageSize;
    return is_needed(key) ? p_.table.row(split_.sequence)[first >> p_.table.shift] : -1;
  }

  const AttentionProblem& p_;
  const Split& split_;
  int64_t next_ = 0;
  int pages_ = 0;
};
#endif

// A tile of 8-bit keys and one of values in shared memory, with their scales.
template <int kKeys, int kDim>
struct alignas(16) RoundedTiles {
  int8_t rows[2][kKeys][kDim];
  float scales[2][kKeys];

#if __CUDA_ARCH__ >= 800
  // What does not exist becomes zeros.
  template <class Pages>
  TS_DEVICE void fetch(const AttentionProblem& p, const Pages& pages, unsigned head, int key,
                       int count) {
#pragma unroll
    for (int pass = 0; pass < kKeys; pass += kRowsPerPass) {
      const int row = pass + threadIdx.x / kChunks, column = 16 * (threadIdx.x % kChunks);
      const int page = pages.of_row(row);
      const unsigned safe = max(page, 0), place = p.table.place_in_page(key + row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy_async(shared_address(&rows[i][row][column]),
                   (i ? p.v : p.k).at(safe, head, place) + column,
                   page >= 0 && row < count && column < (i ? p.v_dim : p.dim));
      }
    }
    if (const int row = threadIdx.x; row < kKeys) {
      const int page = pages.of_row(row);
      const unsigned safe = max(page, 0), place = p.table.place_in_page(key + row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy_async<4>(shared_address(&scales[i][row]),
                      (i ? p.v_scales : p.k_scales).at(safe, head, place),
                      page >= 0 && row < count);
      }
    }
  }

  // Into two tiles of halves, one after the other.
  template <class T>
  TS_DEVICE void widen(char* tiles) const {
    using Layout = TileOf<T, kDim>;
    // Which of its two pieces a thread takes first, so that no two meet in a bank.
    const int first = (threadIdx.x / 8 + (kDim > 64 ? threadIdx.x / 4 : 0)) % 2;
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int pass = 0; pass < kKeys; pass += kRowsPerPass) {
        const int row = pass + threadIdx.x / kChunks;
        const Widening widened(scales[i][row]);
#pragma unroll
        for (int turn = 0; turn < 2; ++turn) {
          const int chunk = threadIdx.x % kChunks * 2 + (first ^ turn);
          const uint2 eight = *reinterpret_cast<const uint2*>(&rows[i][row][8 * chunk]);
          const uint2 low = widened.template four<T>(eight.x),
                      high = widened.template four<T>(eight.y);
          *reinterpret_cast<uint4*>(tiles + i * kKeys * Layout::kPitch +
                                    Layout::offset(row, chunk)) = {low.x, low.y, high.x, high.y};
        }
      }
    }
  }

 private:
  static constexpr int kChunks = kDim / 16, kRowsPerPass = kTileThreads / kChunks;

  // A byte is moved into a float32 that then holds kZero more than it, and one FMA does the rest.
  // That is exact if the scale has 15 bits, which is still four more than a half's.
  struct Widening {
    static constexpr float kZero = 32768 + 128;
    float scale, offset;

    TS_DEVICE explicit Widening(float exact)
        : scale(__uint_as_float(__float_as_uint(exact) & 0xFFFFFE00)), offset(-kZero * scale) {}

    template <class T>
    TS_DEVICE uint2 four(uint32_t bytes) const {
      const auto one = [&](int i) {
        const uint32_t bits = __byte_perm(bytes ^ 0x80808080, 0x47000000, 0x7404 | i << 4);
        return fmaf(__uint_as_float(bits), scale, offset);
      };
      return {pack<T>(one(0), one(1)), pack<T>(one(2), one(3))};
    }
  };
#endif
};

}  // namespace ts::cuda
