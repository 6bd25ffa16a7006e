// The PTX instructions the kernels use, by name. Shared-memory addresses are 32-bit offsets.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "core/dtype.h"

#define TS_DEVICE __device__ __forceinline__

namespace ts::cuda {

constexpr unsigned kFullWarp = 0xFFFFFFFF;

template <class T>
constexpr bool kIsFloat32 = std::is_same_v<T, float>;

TS_DEVICE int lane_id() { return threadIdx.x % 32; }

// A value that all lanes share, in a way the compiler can see.
TS_DEVICE int uniform(int x) { return __shfl_sync(kFullWarp, x, 0); }

TS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

TS_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TS_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2e); }

// Close enough for halves, and one instruction.
TS_DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TS_DEVICE float fast_sqrt(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Adds 1 to a counter that wraps to 0 after `last`, and returns what it held. Whoever counts later
// sees what was written before.
TS_DEVICE unsigned count_in(unsigned* counter, unsigned last) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before;
}

// Waits for `threads` threads that name the same barrier.
TS_DEVICE void sync_group(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A barrier for a whole cluster, which exists from sm_90 on. It orders only shared memory, so it
// waits for no store to global memory.
TS_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  __syncwarp();
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed.aligned;"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
#endif
}

// The same place in the shared memory of another thread block of the cluster.
template <class Element>
TS_DEVICE const Element* in_block(const Element* mine, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  return static_cast<const Element*>(__cluster_map_shared_rank(mine, rank));
#else
  return mine;
#endif
}

// A launch that overlaps the one before it (Grid) starts once all of that one's thread blocks have
// called allow_next_launch. It must call await_last_launch before it ends.
TS_DEVICE void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TS_DEVICE void await_last_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A load that starts here, however late its result is used.
TS_DEVICE uint32_t load_now(const void* word) {
  uint32_t value;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(value) : "l"(word));
  return value;
}

// Asks for up to `bytes` bytes to be brought into the L2 cache. Does nothing before sm_90.
TS_DEVICE void prefetch([[maybe_unused]] const char* first, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes < 16) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   reinterpret_cast<uintptr_t>(first) & ~uintptr_t{15}),
               "r"(bytes & ~15));
#endif
}

// The same for the line that holds one byte, on any GPU.
TS_DEVICE void prefetch_line(const void* byte) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(byte));
}

// A store to global memory with no branch around it, so that a run of them can overlap.
TS_DEVICE void store_if(bool wanted, void* to, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          int{wanted}),
      "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

// Starts a copy to shared memory. If not `valid`, reads nothing and writes zeros.
template <int kBytes = 16>
TS_DEVICE void copy_async(uint32_t to, const void* from, bool valid) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid ? 16 : 0));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
                 "r"(valid ? kBytes : 0));
  }
}

// For the L2 cache: whether lines are the first to go.
TS_DEVICE uint64_t eviction_policy(bool is_read_once) {
  uint64_t policy;
  if (is_read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

template <int kBytes>
TS_DEVICE void copy_async(uint32_t to, const void* from, bool valid, uint64_t policy) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
        "l"(from), "r"(valid ? 16 : 0), "l"(policy));
  } else {
    copy_async<kBytes>(to, from, valid);
  }
}

// As copy_async, but unless `wanted` it writes nothing either.
TS_DEVICE void copy_async_if(bool wanted, uint32_t to, const void* from, bool valid) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global.L2::128B [%1], [%2], 16, "
      "%3; }" ::"r"(int{wanted}),
      "r"(to), "l"(from), "r"(valid ? 16 : 0));
}

TS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int kStillInFlight>
TS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillInFlight) : "memory");
}

TS_DEVICE void wait_for_all_copies() {
#if __CUDA_ARCH__ >= 800
  commit_copies();
  wait_for_copies<0>();
#endif
}

// A barrier after which every copy that the thread block has started is there.
TS_DEVICE void await_copies() {
  wait_for_all_copies();
  __syncthreads();
}

// Four 8x8 matrices of 16-bit elements. Each lane gives the address of one row.
TS_DEVICE void load_matrices(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row));
}

TS_DEVICE void load_matrices_transposed(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row));
}

TS_DEVICE void load_words(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address));
}

TS_DEVICE void store_words(uint32_t address, const uint32_t* four) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(four[0]),
               "r"(four[1]), "r"(four[2]), "r"(four[3])
               : "memory");
}

// From that place in a thread block of the cluster. Before sm_90 there is only this one.
TS_DEVICE float load_float_in(uint32_t address, [[maybe_unused]] int rank) {
  float value;
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %1, %2; ld.shared::cluster.f32 %0, [at]; }"
      : "=f"(value)
      : "r"(address), "r"(rank)
      : "memory");
#else
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
#endif
  return value;
}

// Has a value worked out here, while there is time, and not where it is first needed.
template <class Value>
TS_DEVICE Value computed_now(Value value) {
  if constexpr (sizeof value == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

TS_DEVICE uint32_t load_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

template <int kBits>
TS_DEVICE uint32_t load_bits(uint32_t address) {
  uint32_t bits;
  if constexpr (kBits == 8) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(bits) : "r"(address));
  } else {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address));
  }
  return bits;
}

// The reverse of load_matrices, from sm_90 on.
TS_DEVICE void store_matrices(uint32_t row, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

TS_DEVICE void store_matrices_transposed(uint32_t row, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

// Transposes an 8x8 matrix of 16-bit elements that the warp holds as ldmatrix leaves one.
TS_DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The first 19 bits of a float32. The tensor cores ignore the others.
struct Tf32 {};

// c (16x8, fp32) += a (16x16) * b (16x8) on the tensor cores. In Tf32 the depth is 8.
template <class T>
TS_DEVICE void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define TS_MMA(depth, type)                                             \
  asm("mma.sync.aligned.m16n8k" #depth ".row.col.f32." type "." type    \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    TS_MMA(16, "f16");
  } else if constexpr (std::is_same_v<T, Tf32>) {
    TS_MMA(8, "tf32");
  } else {
    TS_MMA(16, "bf16");
  }
#undef TS_MMA
}

// Two floats rounded into one register of 16-bit elements, and back.
template <class T>
TS_DEVICE uint32_t pack(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, 4);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, 4);
  }
  return word;
}

template <class T>
TS_DEVICE float unpack(uint32_t word, bool high) {
  if constexpr (std::is_same_v<T, __half>) {
    __half2 pair;
    memcpy(static_cast<void*>(&pair), &word, 4);
    return high ? __high2float(pair) : __low2float(pair);
  } else {
    return __uint_as_float(high ? word & 0xFFFF0000 : word << 16);
  }
}

template <class T>
TS_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  const Pair result = __hsub2(reinterpret_cast<Pair&>(a), reinterpret_cast<Pair&>(b));
  return reinterpret_cast<const uint32_t&>(result);
}

// (word & mask) ^ others. The compiler would take two instructions for two constants.
TS_DEVICE uint32_t bits_in(uint32_t word, uint32_t mask, uint32_t others) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(others));
  return word;
}

// Writes x times `factor`, or zeros if that is 0.
template <class T>
TS_DEVICE void store_four(char* at, float4 x, float factor) {
  x = factor == 0.f ? float4{} : float4{x.x * factor, x.y * factor, x.z * factor, x.w * factor};
  if constexpr (kIsFloat32<T>) {
    *reinterpret_cast<float4*>(at) = x;
  } else {
    *reinterpret_cast<uint2*>(at) = {pack<T>(x.x, x.y), pack<T>(x.z, x.w)};
  }
}

// Calls body(T{}) with the C++ type of a TsDtype.
template <class Body>
void with_element_type(int dtype, Body body) {
  dtype == TS_FLOAT32   ? body(float{})
  : dtype == TS_FLOAT16 ? body(__half{})
                        : body(__nv_bfloat16{});
}

// One element whose type is known only at run time.
TS_DEVICE float load_float(const char* at, int dtype) {
  if (dtype == TS_FLOAT32) return *reinterpret_cast<const float*>(at);
  const uint16_t bits = *reinterpret_cast<const uint16_t*>(at);
  return dtype == TS_FLOAT16 ? unpack<__half>(bits, false) : unpack<__nv_bfloat16>(bits, false);
}

TS_DEVICE void store_float(char* at, int dtype, float x) {
  if (dtype == TS_FLOAT32) {
    *reinterpret_cast<float*>(at) = x;
  } else {
    *reinterpret_cast<uint16_t*>(at) =
        dtype == TS_FLOAT16 ? pack<__half>(x, x) : pack<__nv_bfloat16>(x, x);
  }
}

// Reductions over aligned groups of `lanes` lanes, a power of two up to kMost. Every lane gets the
// result. Shuffling in vain is cheaper than branching on a run-time `lanes`.
template <int kMost = 32>
TS_DEVICE float max_over_lanes(float x, int lanes = kMost) {
#pragma unroll
  for (int step = kMost / 2; step > 0; step /= 2) {
    const float other = __shfl_xor_sync(kFullWarp, x, step);
    if (step < lanes) x = fmaxf(x, other);
  }
  return x;
}

template <int kMost = 32>
TS_DEVICE float sum_over_lanes(float x, int lanes = kMost) {
#pragma unroll
  for (int step = kMost / 2; step > 0; step /= 2) {
    const float other = __shfl_xor_sync(kFullWarp, x, step);
    if (step < lanes) x += other;
  }
  return x;
}

// The sum of x over the lanes before this one.
template <class Integer>
TS_DEVICE Integer sum_before_lane(Integer x) {
  Integer sum = x;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Integer earlier = __shfl_up_sync(kFullWarp, sum, step);
    if (lane_id() >= step) sum += earlier;
  }
  return sum - x;
}

}  // namespace ts::cuda
