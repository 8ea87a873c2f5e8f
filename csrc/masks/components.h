// 8-connected components, by a lock-free union-find over the runs of set bits in each word.
#pragma once

#include "bits.h"

namespace masks {

struct Node {
  int32_t parent, size;
};

SHARED inline Word run_starts(Word word) { return word & ~(word << 1); }
SHARED inline Word first_run(Word word) { return word & ~(word + (word & (0 - word))); }

// A run's id is 32 * its word's index in the mask + its rank in the word, so ids follow reading order.
// A parent's id is below its child's: no interleaving of threads can make a cycle, and a root is its
// component's first run. Only `unite` changes a root, by compare-and-swap. `root` rewrites only non-roots,
// and only to an ancestor, so it does not matter which of two such writes lands last.
class Forest {
 public:
  static constexpr int kMaxRuns = kWordBits / 2;
  static int64_t scratch_bytes(Shape shape) { return shape.words() * (sizeof(Word) + kMaxRuns * sizeof(Node)); }

  Forest(Shape shape, Word* scratch)
      : planes{scratch, shape}, nodes_(reinterpret_cast<Node*>(scratch + shape.words())) {}

  Planes planes;

  SHARED int first_id(Site at) const { return (at.y * planes.shape.row_words() + at.i) * kMaxRuns; }

  // Stored rank by rank: most words have one run at most, so most of the memory is never touched.
  SHARED Node& node(int64_t n, int id) const {
    const unsigned rank = unsigned(id) % kMaxRuns, word = unsigned(id) / kMaxRuns;
    return nodes_[(rank * planes.shape.count + n) * planes.shape.mask_words() + word];
  }

  template <class Visit>
  SHARED void each_run(Site at, Visit visit) const {
    Word rest = planes[at];
    for (int rank = 0; rest; ++rank) {
      const Word run = first_run(rest);
      visit(first_id(at) + rank, run);
      rest ^= run;
    }
  }

  SHARED void plant(Site at, Word word) const {
    planes[at] = word;
    each_run(at, [&](int id, Word) { node(at.n, id) = {id, 0}; });
  }

  // Joins each run of a word to those that it touches on the left and above.
  SHARED void link(Site at) const {
    each_run(at, [&](int id, Word run) {
      auto join = [&](int y, int i, Word bits) {
        const Word other = planes[{at.n, y, i}];
        for (Word rest = run_starts(other & bits); rest; rest &= rest - 1) {
          const int rank = count_bits(run_starts(other) & (rest ^ (rest - 1))) - 1;
          unite(at.n, id, first_id({at.n, y, i}) + rank);
        }
      };
      const bool leftmost = run & 1 && at.i > 0, rightmost = run >> 63 && at.i + 1 < planes.shape.row_words();
      if (leftmost) join(at.y, at.i - 1, Word{1} << 63);
      if (at.y == 0) return;
      join(at.y - 1, at.i, run | run << 1 | run >> 1);
      // A diagonal neighbour matters only if the pixel straight above does not already lead to it.
      const Word above = planes[{at.n, at.y - 1, at.i}];
      if (leftmost && !(above & 1)) join(at.y - 1, at.i - 1, Word{1} << 63);
      if (rightmost && !(above >> 63)) join(at.y - 1, at.i + 1, 1);
    });
  }

  // Once every word is linked: adds each run's pixels to its root. Other nodes keep size 0.
  SHARED void weigh(Site at) const {
    each_run(at, [&](int id, Word run) { add(node(at.n, root(at.n, id)).size, count_bits(run)); });
  }

  SHARED int root(int64_t n, int id) const {
    for (int parent = load(node(n, id).parent); parent != id;) {
      const int grandparent = load(node(n, parent).parent);
      if (grandparent == parent) return parent;
      store(node(n, id).parent, grandparent);
      id = grandparent;
      parent = load(node(n, id).parent);
    }
    return id;
  }

 private:
  SHARED void unite(int64_t n, int a, int b) const {
    do {
      a = root(n, a);
      b = root(n, b);
    } while (a != b && !replace(node(n, most(a, b)).parent, most(a, b), least(a, b)));
  }

#ifdef __CUDA_ARCH__
  SHARED static int load(const int32_t& slot) { return *static_cast<const volatile int32_t*>(&slot); }
  SHARED static void store(int32_t& slot, int value) { *static_cast<volatile int32_t*>(&slot) = value; }
  SHARED static void add(int32_t& slot, int value) { atomicAdd(&slot, value); }
  SHARED static bool replace(int32_t& slot, int old, int value) { return atomicCAS(&slot, old, value) == old; }
#else
  SHARED static int load(const int32_t& slot) { return __atomic_load_n(&slot, __ATOMIC_RELAXED); }
  SHARED static void store(int32_t& slot, int value) { __atomic_store_n(&slot, value, __ATOMIC_RELAXED); }
  SHARED static void add(int32_t& slot, int value) { __atomic_fetch_add(&slot, value, __ATOMIC_RELAXED); }
  SHARED static bool replace(int32_t& slot, int old, int value) {
    return __atomic_compare_exchange_n(&slot, &old, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
#endif

  Node* nodes_;
};

// Once every word is planted: leaves each component's size in its root.
template <class Device>
void grow(const Device& device, Forest forest) {
  device.each_word(forest.planes.shape, [=] SHARED(Site at) { forest.link(at); });
  device.each_word(forest.planes.shape, [=] SHARED(Site at) { forest.weigh(at); });
}

// Among components of one size, the first in reading order wins.
struct Largest {
  int size = 0, root = 0;

  SHARED Largest operator+(const Largest& other) const {
    return other.size > size || (other.size == size && other.root < root) ? other : *this;
  }
};

struct Flags {
  SHARED uint8_t flat(int64_t, bool foreground) const { return foreground; }
  SHARED void paint_edges(Site, Word, uint8_t*) const {}
};

inline int64_t largest_component_scratch_bytes(Shape shape) {
  return Forest::scratch_bytes(shape) + shape.count * sizeof(int32_t);
}

template <class Device, class Pixel>
void largest_component(const Device& device, Shape shape, const Pixel* pixels, uint8_t* out, Word* scratch) {
  const Forest forest(shape, scratch);
  int32_t* winners = reinterpret_cast<int32_t*>(scratch + Forest::scratch_bytes(shape) / sizeof(Word));
  device.template pack<false>(shape, pixels, [=] SHARED(Site at, Word word, float) { forest.plant(at, word); });
  grow(device, forest);
  device.template reduce<Largest>(
      shape,
      [=] SHARED(Largest& largest, Site at) {
        forest.each_run(at, [&](int id, Word) { largest = largest + Largest{forest.node(at.n, id).size, id}; });
      },
      1, [=] SHARED(const Largest& largest, int64_t n, int) { winners[n] = largest.root; });
  device.each_word(shape, [=] SHARED(Site at) {
    Word kept = 0;
    forest.each_run(at, [&](int id, Word run) { kept |= forest.root(at.n, id) == winners[at.n] ? run : 0; });
    forest.planes[at] = kept;
  });
  device.unpack(forest.planes, Flags{}, out);
}

}  // namespace masks
