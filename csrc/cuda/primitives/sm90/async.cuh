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

  // At the same barrier of a thread block of the cluster.
  TS_DEVICE void arrive_in(int rank) {
    asm volatile(
        "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  TS_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Holds the phase open until this thread's copy_async calls so far are done. wgmma may then
  // read them with no proxy fence, as in CUTLASS's main loop on cp.async.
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

// The same for a matrix, to that place and barrier in both thread blocks of a cluster of two.
TS_DEVICE void copy_box_to_pair(uint32_t to, Barrier& barrier, const CUtensorMap& map, int column,
                                int row) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster "
      "[%0], [%1, {%3, %4, %5, %5}], [%2], %6;" ::"r"(to),
      "l"(&map), "r"(barrier.address()), "r"(column), "r"(row), "r"(0), "h"(uint16_t{3})
      : "memory");
}

// Lets the TMA see what this thread has written to shared memory.
TS_DEVICE void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts storing one box of a matrix. What lies outside the matrix is left out.
TS_DEVICE void store_box(const CUtensorMap& map, int column, int row, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(0), "r"(from)
      : "memory");
}

// Until this thread's stores have read their boxes, or until they are done.
TS_DEVICE void wait_for_boxes() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
TS_DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace ts::cuda::sm90
