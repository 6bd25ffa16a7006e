// The GPU scratch memory of one session, which all its nodes share.
//
// It comes from the session's allocator, which does not know when a stream is done with it, and a
// captured CUDA graph keeps its address. So it is kept, for each stream, as long as the session
// lives.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "bindings/ort/api.h"
#include "core/portable.h"

namespace ts::ort {

class Scratch {
  struct Buffer {
    void* data;
    size_t bytes;
  };

  struct Stream {
    std::mutex mutex;
    OrtAllocator* allocator = nullptr;
    std::map<int, Buffer> buffers;  // by order within a run
    std::vector<void*> allocations;
  };

 public:
  // A node knows its session only by that session's logger.
  static std::shared_ptr<Scratch> of_session(const Api& api, const OrtKernelInfo* info) {
    static std::mutex mutex;
    static auto& sessions = *new std::map<const OrtLogger*, std::weak_ptr<Scratch>>;
    const OrtLogger* logger = nullptr;
    api.require(api.KernelInfo_GetLogger(info, &logger));
    const std::lock_guard lock(mutex);
    for (auto it = sessions.begin(); it != sessions.end();)
      it = it->second.expired() ? sessions.erase(it) : std::next(it);
    std::shared_ptr<Scratch> scratch = sessions[logger].lock();
    if (!scratch) sessions[logger] = scratch = std::make_shared<Scratch>(api);
    return scratch;
  }

  explicit Scratch(const Api& api) : api_(api) {}

  ~Scratch() {
    for (auto& [_, stream] : streams_) {
      for (void* data : stream.allocations)
        api_.ReleaseStatus(api_.AllocatorFree(stream.allocator, data));
      if (stream.allocator) api_.ReleaseAllocator(stream.allocator);
    }
  }

  // One node's use of a stream's memory. Runs may share a stream, and their launches must then not
  // interleave.
  class Lease {
   public:
    Lease(Scratch& scratch, void* stream)
        : api_(scratch.api_), stream_(scratch.of_stream(stream)), lock_(stream_.mutex) {}

    // On the device of `beside`.
    void* allocate(size_t bytes, OrtKernelContext* context, const OrtValue* beside) {
      if (!stream_.allocator) {
        const OrtMemoryInfo* memory = nullptr;
        api_.require(api_.GetTensorMemoryInfo(beside, &memory));
        api_.require(api_.KernelContext_GetAllocator(context, memory, &stream_.allocator));
      }
      Buffer& buffer = stream_.buffers[count_++];
      if (buffer.bytes < bytes) {
        Buffer larger{nullptr, greater(bytes, 2 * buffer.bytes)};
        api_.require(api_.AllocatorAlloc(stream_.allocator, larger.bytes, &larger.data));
        stream_.allocations.push_back(larger.data);
        buffer = larger;
      }
      return buffer.data;
    }

   private:
    const Api& api_;
    Stream& stream_;
    const std::lock_guard<std::mutex> lock_;
    int count_ = 0;
  };

 private:
  Stream& of_stream(void* stream) {
    const std::lock_guard lock(mutex_);
    return streams_[stream];
  }

  const Api& api_;
  std::mutex mutex_;
  std::map<void*, Stream> streams_;
};

}  // namespace ts::ort
