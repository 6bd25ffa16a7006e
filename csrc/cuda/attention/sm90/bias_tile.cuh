// A bias on its way to a warp's scores. Each warp copies its own part of the next tile into shared
// memory of its own, a whole turn before it is needed, so no barrier is shared with others.
//
// A line is one query's keys. Lines may start anywhere, so what is copied is the aligned chunks
// that they lie in. The spare chunk that this takes also keeps lines in different banks.
#pragma once

#include "cuda/attention/common/scores.cuh"

namespace ts::cuda::sm90 {

// For 16 rows of kWidth scores, and elements of up to kMostBytes.
template <int kWidth, bool kOwnsKeys, int kMostBytes>
class BiasTile {
  static constexpr int kLines = kOwnsKeys ? kWidth : 16, kKeys = kOwnsKeys ? 16 : kWidth;
  static constexpr int kPitch = kKeys * kMostBytes + 16;

 public:
  TS_DEVICE void fetch(const View& bias, const Patch& at) {
    __syncwarp();
    is_float(bias) ? fetch_as<4>(bias, at) : fetch_as<2>(bias, at);
  }

  // A warp asks the L2 cache for all 64 rows of a consumer.
  static TS_DEVICE void prefetch(const View& bias, const Patch& at) {
    constexpr int kRows = 64, kQueries = kOwnsKeys ? kWidth : kRows;
    const int query = kOwnsKeys ? at.column : at.row, key = kOwnsKeys ? at.row : at.column;
    const int lines = min((kOwnsKeys ? at.columns : at.rows) - query, kQueries),
              bytes = min((kOwnsKeys ? at.rows : at.columns) - key, kOwnsKeys ? kRows : kWidth) *
                      int(bias.column);
    const char* const first =
        bias.at(unsigned(at.b), unsigned(at.head), unsigned(query)) + unsigned(key) * bias.column;
#pragma unroll 1
    for (int offset = 0; offset < bytes; offset += 128) {
#pragma unroll
      for (int line = 0; line < kQueries; line += 32) {
        if (line + lane_id() < lines) prefetch_line(first + (line + lane_id()) * bias.row + offset);
      }
    }
  }

  template <class T>
  TS_DEVICE void add_to(Scores<T, 1, kWidth>& scores, const View& bias, const Patch& at) const {
    wait_for_all_copies();
    __syncwarp();
    const unsigned first = reinterpret_cast<uintptr_t>(bias.at(at.b, at.head, 0)), step = bias.row;
    if (is_float(bias)) {
      add_elements<float>(scores, first, step, bias.column);
    } else if ((first | step) % 16 != 0 || bias.column == 0) {
      add_elements<T>(scores, first, step, bias.column);
    } else {
      add_matrices(scores);
    }
  }

 private:
  static TS_DEVICE bool is_float(const View& bias) {
    return kMostBytes == 4 && bias.dtype == TS_FLOAT32;
  }

  template <int kBytes>
  TS_DEVICE void fetch_as(const View& bias, const Patch& at) {
    constexpr int kChunks = kKeys * kBytes / 16, kStep = 32 / kChunks;
    const int query = kOwnsKeys ? at.column : at.row, key = kOwnsKeys ? at.row : at.column;
    // The bytes reach a chunk past the tile if its line does, so only a line's end cuts a chunk.
    const int keys = min((kOwnsKeys ? at.rows : at.columns) - key, kKeys + 16 / kBytes),
              lines = keys > 0 ? (kOwnsKeys ? at.columns : at.rows) - query : 0,
              bytes = bias.column ? keys * kBytes : kBytes;
    const char* const first =
        bias.at(unsigned(at.b), unsigned(at.head), unsigned(query)) + unsigned(key) * bias.column;
    const uint32_t tile = shared_address(bytes_);
    if ((reinterpret_cast<int64_t>(first) | bias.row | bytes) % 16 == 0) {
      const int line = lane_id() / kChunks, offset = lane_id() % kChunks * 16;
      const char* from = first + line * bias.row + offset;
#pragma unroll
      for (int i = 0; i < kLines; i += kStep, from += kStep * bias.row)
        copy_async(tile + (line + i) * kPitch + offset, from, i < lines - line && offset < bytes);
      return;
    }
#pragma unroll 1
    for (unsigned i = lane_id(); i < kLines * (kChunks + 1); i += 32) {
      const int line = i / (kChunks + 1), offset = i % (kChunks + 1) * 16;
      const char* const start = first + line * bias.row;
      const int early = reinterpret_cast<uintptr_t>(start) % 16;
      const int left = line < lines ? early + bytes - offset : 0, to = line * kPitch + offset;
      const char* const from = start - early + offset;
      if (left <= 0 || left >= 16) {
        copy_async(tile + to, from, left > 0);
        continue;
      }
      // The tensor may end within this chunk.
#pragma unroll 1
      for (int at = 0; at < 16; at += 2) {
        *reinterpret_cast<uint16_t*>(bytes_ + to + at) =
            at < left ? *reinterpret_cast<const uint16_t*>(from + at) : 0;
      }
    }
  }

  // Lines that are 8 apart lie alike in their chunks.
  template <class Element, class Scores>
  TS_DEVICE void add_elements(Scores& scores, unsigned first, unsigned step, int key_step) const {
    scores.for_each([&](float& s, int r, int i) {
      const int line = kOwnsKeys ? Scores::column(i) : Scores::row(r),
                alike = kOwnsKeys ? Scores::column(i % 2) : Scores::row(0),
                key = kOwnsKeys ? Scores::row(r) : Scores::column(i);
      const char* const element =
          bytes_ + line * kPitch + (first + alike * step) % 16 + key * key_step;
      s = add_bias(s, *reinterpret_cast<const Element*>(element));
    });
  }

  template <class T>
  TS_DEVICE void add_matrices(Scores<T, 1, kWidth>& scores) const {
    const int line = kOwnsKeys ? lane_id() % 8 + lane_id() / 16 * 8 : lane_id() % 16,
              chunk = kOwnsKeys ? lane_id() / 8 % 2 : lane_id() / 16;
    const uint32_t lane = shared_address(bytes_) + line * kPitch + 16 * chunk;
#pragma unroll
    for (int n = 0; n < kWidth / 16; ++n) {
      uint32_t pairs[4];
      kOwnsKeys ? load_matrices_transposed(pairs, lane + 16 * n * kPitch)
                : load_matrices(pairs, lane + 32 * n);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        float& s = scores(j / 2 % 2, 4 * n + j / 4 * 2 + j % 2);
        s = add_bias(s, unpack<T>(pairs[j / 2], j % 2));
      }
    }
  }

  alignas(16) char bytes_[kLines * kPitch];
};

// Where there is no room for one.
template <int kWidth, bool kOwnsKeys>
class BiasTile<kWidth, kOwnsKeys, 0> {};

}  // namespace ts::cuda::sm90
