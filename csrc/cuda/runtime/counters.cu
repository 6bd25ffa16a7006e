// Counters for thread blocks that must agree on something within a launch.
//
// Zeroing them would be a launch of its own. So each stream has its own set in the library's
// memory, which every kernel leaves at zero. A captured graph counts as a stream, since it can be
// replayed on any.
#include <map>
#include <mutex>

#include "cuda/runtime/launch.h"

namespace ts::cuda {
namespace {

constexpr size_t kSets = 1024;
__device__ unsigned sets[kSets][kCounters];

struct Owners {
  unsigned (*first)[kCounters] = nullptr;
  std::map<std::pair<unsigned long long, unsigned long long>, size_t>
      set_of;  // by graph and stream
};

}  // namespace

unsigned* Launcher::counters() const {
  cudaStreamCaptureStatus capture;
  unsigned long long graph = 0, id = 0;
  require(cudaStreamGetCaptureInfo(stream(), &capture, &graph), "querying the stream");
  if (capture == cudaStreamCaptureStatusNone) {
    graph = ~0ull;
    require(cudaStreamGetId(stream(), &id), "querying the stream");
  } else {
    id = reinterpret_cast<uintptr_t>(stream());
  }

  static std::mutex mutex;
  static auto& devices = *new std::map<int, Owners>;
  {
    const std::lock_guard lock(mutex);
    Owners& owners = devices[device_.index()];
    if (!owners.first) {
      require(cudaGetSymbolAddress(reinterpret_cast<void**>(&owners.first), sets),
              "loading the kernels");
    }
    if (owners.set_of.size() < kSets) owners.set_of.try_emplace({graph, id}, owners.set_of.size());
    if (const auto found = owners.set_of.find({graph, id}); found != owners.set_of.end())
      return owners.first[found->second];
  }
  unsigned* const scratch = allocate_array<unsigned>(kCounters);
  require(cudaMemsetAsync(scratch, 0, sizeof sets[0], stream()), "zeroing counters");
  return scratch;
}

}  // namespace ts::cuda
