// Attention's gradients in plain fp32 arithmetic for any type, head size, strides and GPU.
//
// The two runs are those of sm80/backward.cu: a thread block owns 32 queries and streams keys,
// then owns 32 keys and streams queries, 64 at a time (tile.cuh). It keeps 128 columns of the
// gradients, so larger heads take several blocks. Bound by the fp32 multiply-add rate and
// shared-memory reads.
#include "cuda/attention/common/mean_correction.cuh"
#include "cuda/attention/general/tile.cuh"

namespace ts::cuda {
namespace {

constexpr int kTiles = 2, kRows = kGeneralRows;

// `rows` rows of one head, from `first` on.
struct Strip {
  int64_t b, head, first;
  int rows;

  template <int kCount>
  TS_DEVICE void load(TileRow* tile, const View& view, int column, int size) const {
    load_tile<kCount>(tile, rows, column, size, view.dtype,
                      view.dtype == TS_FLOAT32 && has_aligned_rows(view, size),
                      [&](int r, int d) { return view.at(b, head, first + r) + d * view.column; });
  }
};

// Rounded as in add_dots, so that a query with one key has no gradient at all.
TS_DEVICE float grad_out_dot_out(const GradientProblem& g, const QueryRow& row) {
  const View& out = g.forward.out;
  float total = 0.f;
  for (int first = 0; first < g.forward.v_dim; first += kDotRun) {
    float run = 0.f;
    for (int d = first; d < min(first + kDotRun, g.forward.v_dim); ++d) {
      run = fmaf(load_float(row.in(g.grad_out) + d * g.grad_out.column, out.dtype),
                 load_float(row.in(out) + d * out.column, out.dtype), run);
    }
    total += run;
  }
  return total;
}

// `means` holds each query's GradientProblem::start_row, which the first run works out.
template <bool kOwnsKeys>
__global__ __launch_bounds__(kGeneralThreads,
                             2) void general_backward(const __grid_constant__ GradientProblem g,
                                                      Heads heads, int parts, float* means) {
  constexpr Rowwise kRowwise = kOwnsKeys ? Rowwise::kKeys : Rowwise::kQueries;
  __shared__ __align__(16) TileRow own_tile[kRows], streamed_tile[kTileWidth], weights[kRows],
      grads[kRows];
  __shared__ float own_means[kRows], excess[kRows], row_sums[kRows];
  const AttentionProblem& p = g.forward;

  const int64_t row_blocks = p.row_blocks(kRowwise, kRows), index = blockIdx.x / parts;
  const int64_t flat = heads.first + index / row_blocks * heads.step,
                per_entry = kOwnsKeys ? p.kv_heads : p.q_heads();
  const int64_t b = flat / per_entry;
  const RowBlock block = p.row_block(
      kRowwise, kRows, b, kOwnsKeys ? index % row_blocks : row_blocks - 1 - index % row_blocks);
  if (block.rows <= 0) return;
  const Extent& e = block.extent;
  const Strip own{b, flat % per_entry, (kOwnsKeys ? e.first_key : e.first_query) + block.first,
                  int(lesser<int64_t>(block.rows, kRows))};
  const int first_column = blockIdx.x % parts * kTiles * kTileWidth, x = square_x(), y = square_y();
  const auto seen_by = [&](int r) {
    return kOwnsKeys ? p.band.transposed().keys_of(block.first + r, e.keys, e.seeing_queries())
                     : p.band.keys_of(block.first + r, e.queries, e.seen_keys());
  };
  const int64_t begin = seen_by(0).begin;
  const bool idle = kOwnsKeys && are_padding(p, b, own.first, own.first + own.rows);
  const int64_t end = idle ? 0 : seen_by(own.rows - 1).end;

  if (const int r = threadIdx.x; !kOwnsKeys && r < own.rows) {
    const int64_t query = own.first + r, flat_row = p.flat_row(b, own.head, query);
    own_means[r] = g.start_row(b, own.head, query, p.log_sum_exp[flat_row],
                               grad_out_dot_out(g, {b, own.head, query}), first_column == 0);
    if (first_column == 0) means[flat_row] = own_means[r];
    excess[r] = measured_excess(g, b, own.head, query, p.log_sum_exp[flat_row], own_means[r]);
    row_sums[r] = 0.f;
  }
  __syncthreads();

  Square grad_own[kTiles] = {}, grad_v[kTiles] = {};
  for (int64_t turn = 0; turn < (kOwnsKeys ? p.group : 1); ++turn) {
    const int64_t head = kOwnsKeys ? own.head * p.group + turn : own.head;
    for (int64_t start = begin; start < end; start += kTileWidth) {
      const Strip streamed{b, kOwnsKeys ? head : head / p.group,
                           (kOwnsKeys ? e.first_query : e.first_key) + start,
                           int(lesser<int64_t>(end - start, kTileWidth))};
      if (!kOwnsKeys && are_padding(p, b, start, start + streamed.rows)) continue;

      // Both matrices of dot products wait in shared memory, each element with the thread that made
      // it.
      const auto multiply = [&](TileRow* to, const View& of_queries, const View& of_keys,
                                int size) {
        Square dots = {};
        for (int column = 0; column < size; column += kTileWidth) {
          own.load<kRows>(own_tile, kOwnsKeys ? of_keys : of_queries, column, size);
          streamed.load<kTileWidth>(streamed_tile, kOwnsKeys ? of_queries : of_keys, column, size);
          __syncthreads();
          add_dots(dots, own_tile, streamed_tile, size - column);
          __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < 16; ++i) to[y + i / 4][x + i % 4 * 16] = dots[i / 4][i % 4];
      };
      multiply(weights, p.q, p.k, p.dim);
      multiply(grads, g.grad_out, p.v, p.v_dim);

#pragma unroll 1
      for (int r = y; r < y + 4; ++r) {
        const Span visible = r < own.rows ? seen_by(r) : Span{};
        float sum = 0.f;
#pragma unroll 1
        for (int j = x; j < kTileWidth; j += 16) {
          float weight = 0.f, grad = 0.f;
          if (start + j >= visible.begin && start + j < visible.end) {
            const int64_t query = kOwnsKeys ? start + j : block.first + r,
                          key = kOwnsKeys ? block.first + r : start + j;
            const QueryRow row{b, head, e.first_query + query};
            const int64_t flat_row = p.flat_row(b, head, row.query);
            const LogSumExp total = p.log_sum_exp[flat_row];
            const float score = scaled_score(p, weights[r][j]);
            const bool kept =
                !p.dropout.seed || p.dropout.keeps(p.dropout_stream(e.sequence, head), query, key);
            const float gain = kept ? p.dropout.gain : 0.f;
            weight = fast_exp2((final_score(p, score, e, row, key) - pivot(total.reference)) *
                               p.to_log2) *
                     normaliser(total.sum);
            const float centred = grads[r][j] * gain - (kOwnsKeys ? means[flat_row] : own_means[r]);
            grad = weight * (kOwnsKeys ? centred : centred - excess[r]);
            weight *= gain;
            sum += grad;
            if (kOwnsKeys && g.grad_bias.row != 0 && first_column == 0)
              atomicAdd(reinterpret_cast<float*>(row.in(g.grad_bias)) + key, grad);
            if (p.softcap > 0) grad *= 1 - (score / p.softcap) * (score / p.softcap);
          }
          weights[r][j] = weight;
          grads[r][j] = grad;
        }
        if (kOwnsKeys && g.grad_bias.data && g.grad_bias.row == 0 && first_column == 0) {
          sum = sum_over_lanes<16>(sum);
          if (x == 0 && r < own.rows)
            atomicAdd(reinterpret_cast<float*>(g.grad_bias.at(b, head, 0)) + block.first + r, sum);
        }
        if (!kOwnsKeys && g.trial_sums) {
          sum = sum_over_lanes<16>(sum);
          if (x == 0 && r < own.rows) row_sums[r] += sum;
        }
      }

      const auto accumulate = [&](Square(&sums)[kTiles], const TileRow* left, const View& view,
                                  int size) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          if (first_column + tile * kTileWidth >= size) break;
          streamed.load<kTileWidth>(streamed_tile, view, first_column + tile * kTileWidth, size);
          __syncthreads();
          add_weighted(sums[tile], {1.f, 1.f, 1.f, 1.f}, left, streamed_tile);
          __syncthreads();
        }
      };
      accumulate(grad_own, grads, kOwnsKeys ? p.q : p.k, p.dim);
      if constexpr (kOwnsKeys) accumulate(grad_v, weights, g.grad_out, p.v_dim);
    }
  }

  __syncthreads();
  if (!kOwnsKeys && g.trial_sums) {
    if (const int r = threadIdx.x; r < own.rows && first_column == 0)
      g.trial_sums[p.flat_row(b, own.head, own.first + r)] = row_sums[r];
    return;
  }
  const auto store = [&](const Square(&sums)[kTiles], const View& to, int size, float factor) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int first = first_column + tile * kTileWidth;
      emit_tile(sums[tile], weights, own.rows, size - first, [&](int r, int d, float value) {
        store_float(to.at(b, own.head, own.first + r) + (first + d) * to.column, to.dtype,
                    value * factor);
      });
    }
  };
  store(grad_own, kOwnsKeys ? g.grad_k : g.grad_q, p.dim, p.scale);
  if constexpr (kOwnsKeys) store(grad_v, g.grad_v, p.v_dim, 1.f);
}

}  // namespace

void attention_general_backward(const GradientProblem& g, const Launcher& launch) {
  const AttentionProblem& p = g.forward;
  const auto parts_for = [](int size) { return ceil_div(greater(size, 1), kTiles * kTileWidth); };
  const int query_parts = parts_for(p.dim), key_parts = parts_for(greater(p.dim, p.v_dim));
  const Heads all{0, 1, p.batch * p.q_heads()};
  float* const means = launch.allocate_array<float>(all.count * p.queries);
  with_corrected_means(g, launch, [&](const GradientProblem& run) {
    launch(general_backward<false>,
           all.count * p.row_blocks(Rowwise::kQueries, kRows) * query_parts, kGeneralThreads, 0,
           run, all, query_parts, means);
  });
  for (int64_t turn = 0; turn < g.turns(); ++turn) {
    const Heads heads = g.heads_of_turn(turn);
    launch(general_backward<true>, heads.count * p.row_blocks(Rowwise::kKeys, kRows) * key_parts,
           kGeneralThreads, 0, g, heads, key_parts, means);
  }
}

}  // namespace ts::cuda
