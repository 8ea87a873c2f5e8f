// Threads, and the memory that they work in.
#pragma once

#include <omp.h>
#include <sys/mman.h>

#include <memory>

#include "simd.h"

namespace fapr {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

inline Range share(Index count, Index part, Index parts) { return {count * part / parts, count * (part + 1) / parts}; }

// Calls work(part) for each part below `parts`. The team keeps one size: resizing OpenMP's pool is slow.
template <class Work>
void for_each_part(int threads, int parts, Work work) {
  if (parts == 1) return work(0);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int part = 0; part < parts; ++part) work(part);
}

// Shares `count` items out, calling work(part, range) with part < threads. The split is the same on every call.
template <class Work>
void share_out(int threads, Index count, Work work) {
  int parts = std::min<Index>(threads, count);
  if (parts > 0) for_each_part(threads, parts, [&](int part) { work(part, share(count, part, parts)); });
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
