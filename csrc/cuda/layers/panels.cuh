// How the kernel for few rows (few_rows.cu) streams a weight, and multiplies by it.
//
// A panel is 64 columns of a weight, as the model stores them, and as deep as kSlices slices of the
// rows. Half a thread block copies and multiplies it, 16 columns a warp. The weights are the tensor
// cores' left operand, so eight rows fill the right one.
#pragma once

#include "cuda/primitives/fragment_float32.cuh"

namespace ts::cuda {

// A slice of the rows is 128 bytes deep.
constexpr int kPanelColumns = 64, kSliceBytes = 128;

struct Stored {
  const char* data;
  int64_t pitch;  // in bytes

  TS_INLINE const char* row(int64_t index) const { return data + index * pitch; }

  static Stored of(const TsTensor& t) {
    return {static_cast<const char*>(t.data), t.strides[0] * size_of(t.dtype)};
  }
};

struct Weight {
  Stored values, scales, zeros;
  int columns, first_column, first_tile;
};

#if __CUDA_ARCH__ >= 800
TS_DEVICE int warp_in_panel() { return threadIdx.x % kTileThreads / 32; }

// A thread's part in copying one box of a matrix after another into shared memory.
struct Copier {
  static constexpr uint32_t kIdle = ~0u;
  const char* from;
  int64_t next_pass, next_box;
  int rows_left, bytes_left;
  uint32_t to;  // within a panel, or kIdle
};

// Boxes of kDepth by 64 elements of kBits bits, which move kCopy bytes a thread at a time. A head
// is stored transposed. What lies outside the matrix becomes zeros.
template <int kDepth, int kBits, bool kHead, int kCopy = 16>
class Boxes {
  static constexpr int kRows = kHead ? kPanelColumns : kDepth,
                       kRowBytes = (kHead ? kDepth : kPanelColumns) * kBits / 8;
  static constexpr int kAcross = kRowBytes / kCopy, kRowsPerPass = kTileThreads / kAcross;

 public:
  // As in Tile, the chunks of eight rows lie in different banks.
  static TS_DEVICE uint32_t offset(int row, int byte) {
    constexpr int kRowsPerLine = greater(128 / kRowBytes, 1), kChunks = clamp(kRowBytes / 16, 1, 8);
    return row * kRowBytes + (kRows < 8 ? byte : byte ^ 16 * (row / kRowsPerLine % kChunks));
  }

  // From this depth and column on, every `stride`th box goes to `place` in a panel.
  static TS_DEVICE Copier aim(const Stored& matrix, int depth, int width, int column, int columns,
                              int stride, uint32_t place = 0,
                              unsigned thread = threadIdx.x % kTileThreads) {
    const auto bytes_of = [](int elements) { return elements / 2 * kBits / 4; };
    const int own_row = thread / kAcross, own_byte = thread % kAcross * kCopy;
    const int row = (kHead ? column : depth) + own_row,
              byte = bytes_of(kHead ? depth : column) + own_byte;
    const int bytes_left = bytes_of(kHead ? width : columns) - byte;
    return {matrix.row(row) + byte,
            matrix.pitch * kRowsPerPass,
            stride * (kHead ? kRowBytes : kRows * matrix.pitch),
            kHead || bytes_left > 0 ? (kHead ? columns : width) - row : 0,
            bytes_left,
            own_row < kRows ? place + offset(own_row, own_byte) : Copier::kIdle};
  }

  static TS_DEVICE void fetch(Copier& c, uint32_t panel, int stride, uint64_t policy) {
#pragma unroll
    for (int pass = 0; pass * kRowsPerPass < kRows; ++pass) {
      if (kRows < kRowsPerPass && c.to == Copier::kIdle) break;
      copy_async<kCopy>(panel + c.to + pass * kRowsPerPass * kRowBytes, c.from + pass * c.next_pass,
                        pass * kRowsPerPass < c.rows_left && (!kHead || c.bytes_left > 0), policy);
    }
    c.from += c.next_box;
    (kHead ? c.bytes_left : c.rows_left) -= stride * (kHead ? kRowBytes : kRows);
  }
};
#endif

// Weights in the type of the rows.
template <class T, bool kHead>
struct WholePanel {
  static constexpr bool kIsHead = kHead;
  static constexpr int kSlices = 1, kBytes = kPanelColumns * kSliceBytes, kMostRows = 64;
  // Few enough for three thread blocks on a multiprocessor, so the next launch can start beside it.
  static TS_INLINE constexpr int stages_for(int rows) { return rows <= 8 ? 4 : 3; }

#if __CUDA_ARCH__ >= 800
  // It fetches every `stride`th panel from this depth on.
  TS_DEVICE WholePanel(const Weight& weight, int depth, int width, int column, int stride)
      : values_(Values::aim(weight.values, depth, width, column, weight.columns, stride)) {}

  TS_DEVICE void fetch(uint32_t panel, int stride, uint64_t policy) {
    Values::fetch(values_, panel, stride, policy);
  }

  // The panel's column of a thread's first pair of sums, or of its second.
  static TS_DEVICE int column(bool is_second) {
    return 16 * warp_in_panel() + lane_id() / 4 + 8 * is_second;
  }

  // place_of(row, byte) is where the rows lie, from the panel's depth on.
  template <int kEights, class PlaceOf>
  static TS_DEVICE void multiply(float (&sums)[kEights][4], uint32_t panel, PlaceOf place_of) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t weights[2][4];
      Tf32Parts left[2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i % 4 == 0) load(weights[i / 4], panel, 2 * half + i / 4);
        if (kIsFloat32<T>) left[i / 4].set(i % 4, __uint_as_float(weights[i / 4][i % 4]));
      }
#pragma unroll
      for (int n = 0; n < kEights; ++n) {
        const uint32_t rows = place_of(8 * n + lane_id() % 8, 64 * half + lane_id() / 8 * 16);
        if constexpr (kIsFloat32<T>) {
          add_float32(sums[n], left, rows);
        } else {
          uint32_t right[4];
          load_matrices(right, rows);
          multiply_add<T>(sums[n], weights[0], right[0], right[1]);
          multiply_add<T>(sums[n], weights[1], right[2], right[3]);
        }
      }
    }
  }

  // Leaves the finished sums as the tensor cores do.
  template <class Sums>
  static TS_DEVICE void settle(Sums&) {}

 protected:
  using Values = Boxes<kSliceBytes / sizeof(T), 8 * sizeof(T), kHead>;

  // This warp's 16 columns over 32 bytes of the depth, as a left operand.
  static TS_DEVICE void load(uint32_t (&to)[4], uint32_t panel, int block) {
    const int first = 16 * warp_in_panel(), lane = lane_id();
    if constexpr (kHead) {
      load_matrices(to, panel + Values::offset(first + lane % 16, 32 * block + lane / 16 * 16));
    } else if constexpr (kIsFloat32<T>) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        to[i] =
            load_word(panel + Values::offset(8 * block + lane % 4 + i / 2 * 4, 4 * column(i % 2)));
    } else {
      const int row = 16 * block + lane % 8 + lane / 16 * 8;
      load_matrices_transposed(to, panel + Values::offset(row, 2 * first + lane / 8 % 2 * 16));
    }
  }

  // One run, as fragment_float32.cuh explains.
  static TS_DEVICE void add_float32(float (&sums)[4], const Tf32Parts (&left)[2], uint32_t rows) {
    Tf32Parts right;
    right.load(rows);
    float run[4] = {};
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      const Tf32Parts& a = left[i % 2];
      const uint32_t* const b = (i / 2 == 1 ? right.low : right.high) + i % 2 * 2;
      multiply_add<Tf32>(run, i / 2 == 0 ? a.low : a.high, b[0], b[1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += run[i];
  }

  Copier values_;
#endif
};

}  // namespace ts::cuda
