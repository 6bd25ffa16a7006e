// What the host side of a kernel needs to launch it.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <type_traits>

#include "core/dispatch/kernels.h"

namespace ts::cuda {

// Throws if a CUDA call failed.
void require(cudaError_t status, const char* doing);

// The driver is found at run time, so that the library loads where there is none.
void* driver_function(const char* name);
#define TS_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&name)>(driver_function(#name))

// Makes a GPU the thread's current one while it lives. A negative index keeps the one that is.
class CurrentDevice {
 public:
  explicit CurrentDevice(int wanted);
  CurrentDevice(const CurrentDevice&) = delete;
  ~CurrentDevice();

  int index() const { return index_; }

 private:
  CUcontext previous_context_ = nullptr;
  int index_;
  bool changed_;
};

// What a thread block can have on every GPU from sm_80 on; sm_86 and sm_120 have no more.
constexpr int kLeastSharedBytes = 99 * 1024;

// The Hopper pipeline has the last counter, so that a decode launch may overlap it.
constexpr int kCounters = 512;

// Thread blocks. Only on Hopper may they form clusters, or overlap the launch before theirs.
struct Grid {
  int64_t blocks;
  int cluster;
  bool overlaps = false;

  Grid(int64_t blocks, int cluster = 1, bool overlaps = false)
      : blocks(blocks), cluster(cluster), overlaps(overlaps) {}
};

// One call's device, stream and scratch memory. Makes the device current while it lives.
class Launcher {
 public:
  explicit Launcher(const TsContext& context);

  const Gpu& gpu() const { return *gpu_; }
  cudaStream_t stream() const { return static_cast<cudaStream_t>(context_.cuda_stream); }
  bool may_overlap(bool is_allowed) const { return is_allowed && gpu_->is_hopper; }
  void* allocate(size_t bytes) const;
  template <class Element>
  Element* allocate_array(int64_t count) const {
    return count ? static_cast<Element*>(allocate(count * sizeof(Element))) : nullptr;
  }
  void* upload(const void* host, size_t bytes) const;
  // kCounters zeros on the device, which the kernel must leave as zeros.
  unsigned* counters() const;

  template <class... Parameters>
  void operator()(void (*kernel)(Parameters...), Grid grid, int threads, int shared_bytes,
                  const std::remove_const_t<Parameters>&... arguments) const {
    const void* pointers[] = {&arguments...};
    launch(reinterpret_cast<const void*>(kernel), grid, threads, shared_bytes, pointers);
  }

 private:
  void launch(const void* kernel, Grid grid, int threads, int shared_bytes,
              const void** arguments) const;

  const TsContext& context_;
  const CurrentDevice device_;
  const Gpu* gpu_;
};

// Copies between two tensors of one shape. The types are equal, or `to` is bool or float32.
void copy_tensor(const TsTensor& to, const TsTensor& from, const Launcher& launch);

}  // namespace ts::cuda
