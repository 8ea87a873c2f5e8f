// Threads, and the memory that they work in.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <atomic>
#include <chrono>
#include <memory>
#include <vector>

#include "../pool.h"
#include "simd.h"

namespace fapr {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
  Range part(Index index, Index parts) const { return {begin + size() * index / parts, begin + size() * (index + 1) / parts}; }
};

inline Range share(Index count, Index part, Index parts) { return Range{0, count}.part(part, parts); }

// Cuts `rows` evenly into ranges of at most `most`.
template <class Work>
void in_passes(Range rows, Index most, Work work) {
  for (Index pass = 0, passes = ceil_div(rows.size(), most); pass < passes; ++pass) work(rows.part(pass, passes));
}

// How long this thread has waited for others that had no core. Waking a thread takes a tenth of `stall`, and a time
// slice several times as long.
inline thread_local double stalled_seconds = 0;
constexpr double stall = 1e-3;

// Calls work(part) for each part below `parts`.
template <class Work>
void for_each_part(int threads, int parts, Work work) {
  if (parts == 1 || threads == 1) {
    for (int part = 0; part < parts; ++part) work(part);
    return;
  }
  const auto called = std::chrono::steady_clock::now();
  std::atomic<double> stalled = 0;
  pool::for_each(parts, [&](int part) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - called;
    if (waited.count() > stall) stalled = waited.count();
    work(part);
  });
  stalled_seconds += stalled;
}

// Shares `count` items out, calling work(part, range) with part < threads. The split is the same on every call.
template <class Work>
void share_out(int threads, Index count, Work work) {
  int parts = std::min<Index>(threads, count);
  if (parts > 0) for_each_part(threads, parts, [&](int part) { work(part, share(count, part, parts)); });
}

// Calls work(part, task) for each task, with part < threads. A thread starts on its own share, which keeps
// neighbouring tasks in one cache, and then helps the others, since cores seldom run equally fast.
template <class Work>
void for_each_task(int threads, Index count, Work work) {
  struct alignas(64) Taken {
    std::atomic<Index> count;
  };
  const int parts = std::min<Index>(threads, count);
  std::vector<Taken> taken(parts);
  for_each_part(threads, parts, [&](int part) {
    for (int step = 0; step < parts; ++step) {
      const int owner = (part + step) % parts;
      const Range tasks = share(count, owner, parts);
      for (Index task; (task = tasks.begin + taken[owner].count++) < tasks.end;) work(part, task);
    }
  });
}

// A block this large comes fresh from the system, where faulting in small pages can cost more than the op.
inline void prefer_huge_pages(void* data, Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Index page = 2 << 20;
  Index begin = round_up(Index(data), page), end = (Index(data) + bytes) / page * page;
  if (bytes >= 16 * page) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised vectors. Make these outside parallel regions, which an exception cannot leave.
class Buffer {
 public:
  // Aligned by hand: glibc's aligned allocations leave gaps that keep freed blocks from being reused.
  explicit Buffer(Index vectors) : bytes_(new char[vectors * sizeof(Vec) + 64]) {
    prefer_huge_pages(bytes_.get(), vectors * sizeof(Vec));
  }
  Vec* data() const { return reinterpret_cast<Vec*>(round_up(Index(bytes_.get()), 64)); }

 private:
  std::unique_ptr<char[]> bytes_;
};

constexpr Index vectors_in(Index bytes) { return bytes / sizeof(Vec); }
constexpr Index cache_line = vectors_in(64);

}  // namespace fapr
