// PyTorch's threads, through its stable C interface. The modules link no OpenMP of their own: Apple's compiler has
// none, and a second runtime in the process would compete for the cores, or abort it.
#pragma once

#include <cstdint>
#include <utility>

namespace pool {

using Chunk = void (*)(int64_t begin, int64_t end, void* work);
inline int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Chunk chunk, void* work);
inline void (*set_num_threads)(int);  // null in a PyTorch without OpenMP

// For the calling thread alone, unlike torch.set_num_threads.
inline void resize(int threads) {
  if (set_num_threads) set_num_threads(threads);
}

// Calls work(index) for each index below `count`. Each thread takes one run of them, the same on every call.
template <class Work>
void for_each(int64_t count, Work work) {
  const Chunk chunk = [](int64_t begin, int64_t end, void* work) noexcept {
    for (int64_t index = begin; index < end; ++index) (*static_cast<Work*>(work))(index);
  };
  parallel_for(0, count, 1, chunk, &work);
}

// Every module calls this as it loads.
template <class Module>
void join(const Module&) {
  const auto addresses = Module::import("fapr_fast.ops.built").attr("pool_functions")();
  const auto [run, resize] = addresses.template cast<std::pair<uintptr_t, uintptr_t>>();
  parallel_for = reinterpret_cast<decltype(parallel_for)>(run);
  set_num_threads = reinterpret_cast<decltype(set_num_threads)>(resize);
}

}  // namespace pool
