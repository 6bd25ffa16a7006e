#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "core/dispatch/devices.h"
#include "core/error.h"
#include "cuda/runtime/launch.h"

namespace ts::cuda {
namespace {

// Its launch bound tells the host whether the code that the driver chose is sm_90a's.
constexpr int kHopperBound = 64;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ __launch_bounds__(kHopperBound) void probe() {}
#else
__global__ void probe() {}
#endif

bool may_use_hopper() {
  const char* const wanted = std::getenv("TE_SOFTMAX_CUDA_ISA");
  if (!wanted || !*wanted) return true;
  if (std::strcmp(wanted, "sm_80") == 0) return false;
  fail(TS_BAD_VALUE, "TE_SOFTMAX_CUDA_ISA is '", wanted, "'; expected sm_80, or nothing");
}

// `device` must be current.
const Gpu& properties_of(int device) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  Gpu gpu;
  cudaFuncAttributes code;
  require(cudaDeviceGetAttribute(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount, device),
          "querying the GPU");
  require(cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                                 device),
          "querying the GPU");
  require(cudaFuncGetAttributes(&code, probe), "loading the kernels");
  gpu.code_version = code.ptxVersion;
  gpu.is_hopper = may_use_hopper() && code.maxThreadsPerBlock == kHopperBound;
  return known[device] = gpu;
}

// The limit holds for all threads that launch the kernel, so it only ever rises.
void reserve_shared_memory(const void* kernel, int device, int bytes) {
  static std::mutex mutex;
  static auto& limits = *new std::map<std::pair<const void*, int>, int>;
  const std::lock_guard lock(mutex);
  int& limit = limits[{kernel, device}];
  if (bytes <= limit) return;
  require(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "reserving shared memory");
  limit = bytes;
}

}  // namespace

void require(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const char* advice = "";
  if (status == cudaErrorInsufficientDriver) {
    advice =
        ". No NVIDIA driver is installed, or it is too old for CUDA 13: install driver 580 or "
        "later";
  } else if (status == cudaErrorNoDevice) {
    advice = ". Check nvidia-smi and CUDA_VISIBLE_DEVICES";
  } else if (status == cudaErrorNoKernelImageForDevice ||
             status == cudaErrorInvalidDeviceFunction) {
    advice = ". This build has code for " TS_CUDA_ARCHITECTURES
             "; reinstall with TE_SOFTMAX_CUDA_ARCH unset or set to this GPU's";
  }
  fail(TS_FAILED, "CUDA failed while ", doing, ": ", cudaGetErrorString(status), advice);
}

void* driver_function(const char* name) {
  void* function = nullptr;
  require(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
          "looking for the driver");
  return function;
}

CurrentDevice::CurrentDevice(int wanted) {
  int previous = 0;
  require(cudaGetDevice(&previous), "looking for a GPU");
  static const auto get_context = TS_DRIVER_FUNCTION(cuCtxGetCurrent);
  get_context(&previous_context_);
  if (!previous_context_) previous = 0;
  index_ = wanted >= 0 ? wanted : previous;
  changed_ = index_ != previous;
  if (changed_ || !previous_context_) require(cudaSetDevice(index_), "selecting the GPU");
}

// A thread with no context says that it is on GPU 0, and selecting that would create one there. So
// what comes back is the context, or the lack of one.
CurrentDevice::~CurrentDevice() {
  static const auto set_context = TS_DRIVER_FUNCTION(cuCtxSetCurrent);
  if (changed_) set_context(previous_context_);
}

Launcher::Launcher(const TsContext& context)
    : context_(context), device_(context.cuda_device), gpu_(&properties_of(device_.index())) {}

void* Launcher::allocate(size_t bytes) const {
  void* const memory = context_.allocate ? context_.allocate(context_.owner, bytes) : nullptr;
  if (!memory) fail(TS_FAILED, "could not allocate ", bytes, " bytes of scratch memory on the GPU");
  return memory;
}

void* Launcher::upload(const void* host, size_t bytes) const {
  cudaStreamCaptureStatus capture;
  require(cudaStreamIsCapturing(stream(), &capture), "querying the stream");
  if (capture != cudaStreamCaptureStatusNone) {
    fail(TS_BAD_VALUE,
         "a CUDA graph cannot capture this many lengths from the host; move them to the GPU");
  }
  void* const memory = allocate(bytes);
  require(cudaMemcpyAsync(memory, host, bytes, cudaMemcpyHostToDevice, stream()),
          "copying to the GPU");
  return memory;
}

void Launcher::launch(const void* kernel, Grid grid, int threads, int shared_bytes,
                      const void** arguments) const {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX)
    fail(TS_BAD_VALUE, "the input needs ", grid.blocks,
         " thread blocks, over CUDA's limit; split the batch");
  // A block gets 48 KB unasked. Our kernels with dynamic shared memory declare at most 4 besides.
  if (shared_bytes > 44 * 1024) reserve_shared_memory(kernel, device_.index(), shared_bytes);
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  if (grid.overlaps) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    // Launches can share a multiprocessor only if they divide its memory alike.
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(threads), size_t(shared_bytes),
                                  stream(),          attributes,    count};
  require(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)),
          "launching a kernel");
}

void name_device(int index, char* name, size_t capacity) {
  const TsContext context{TS_CUDA, greater(index, 0), nullptr, nullptr, nullptr, nullptr};
  const Launcher loads_the_kernels(context);
  cudaDeviceProp properties;
  require(cudaGetDeviceProperties(&properties, context.cuda_device), "querying the GPU");
  std::snprintf(name, capacity, "%s (sm_%d%d)", properties.name, properties.major,
                properties.minor);
}

}  // namespace ts::cuda
