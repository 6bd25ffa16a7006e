// Lets the CPU kernels run on PyTorch's own threads without linking to it.
#include <atomic>

#include "te_softmax.h"

// A TsContext::parallel_for whose `owner` is the address of torch_parallel_for, from PyTorch's
// stable C ABI. That deals out equal ranges; our tasks are uneven, so its threads draw them
// instead.
extern "C" TS_API int32_t ts_torch_parallel_for(void* owner, size_t count, TsTask task,
                                                void* argument) {
  struct Job {
    std::atomic<size_t> next;
    size_t count;
    TsTask task;
    void* argument;
  } job{{0}, count, task, argument};
  using Body = void (*)(int64_t, int64_t, void*);
  const Body draw_tasks = [](int64_t, int64_t, void* pointer) {
    Job& job = *static_cast<Job*>(pointer);
    for (size_t i; (i = job.next.fetch_add(1, std::memory_order_relaxed)) < job.count;)
      job.task(job.argument, i);
  };
  const auto parallel_for =
      reinterpret_cast<int32_t (*)(int64_t, int64_t, int64_t, Body, void*)>(owner);
  return parallel_for(0, int64_t(count), 1, draw_tasks, &job);
}
