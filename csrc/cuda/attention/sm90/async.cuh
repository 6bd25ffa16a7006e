// Hopper's barriers in shared memory and its tensor copy engine (TMA), by name.
#pragma once

#include <cuda.h>

#include "cuda/primitives/ptx.cuh"

namespace ts::cuda::sm90 {

// True in one lane of a converged warp. Under it the compiler can keep operands uniform.
TS_DEVICE bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Moves registers between the warpgroups of a thread block.
template <int kRegisters>
TS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Lets the TMA see the barriers that this thread has set up.
TS_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Counts towards a sync_group without waiting.
TS_DEVICE void signal_group(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A phase ends when all arrivals, and all the bytes that they announced, are in.
class Barrier {
 public:
  TS_DEVICE void set_up(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  TS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  TS_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Holds the phase open until this thread's copy_async calls so far are done.
  TS_DEVICE void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of the phase with this parity. Before phase 0 ends, parity 1 counts as ended.
  TS_DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "@!p bra.uni again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  TS_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

TS_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Starts copying one box of a tensor. What lies outside the tensor arrives as zeros.
TS_DEVICE void copy_box(uint32_t to, Barrier& barrier, const CUtensorMap& map, int column, int row,
                        int head, int b) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier.address()), "r"(column), "r"(row), "r"(head), "r"(b)
      : "memory");
}

// Lets wgmma and the TMA see what this thread has written to shared memory.
TS_DEVICE void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders this thread's accesses to global memory with the TMA's.
TS_DEVICE void order_async_units() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Starts a copy from shared to global memory, which `adds` to what is there or replaces it.
TS_DEVICE void send_floats(void* to, uint32_t from, int bytes, bool adds) {
  if (adds) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
        "r"(from), "r"(bytes)
        : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
                 "r"(bytes)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;");
}

TS_DEVICE void wait_until_sends_are_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

template <int kStillInFlight>
TS_DEVICE void wait_for_sends() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kStillInFlight) : "memory");
}

TS_DEVICE unsigned load_acquire(const unsigned* word) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

TS_DEVICE void store_release(unsigned* word, unsigned value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

}  // namespace ts::cuda::sm90
