// The CUDA device. Each step is one launch on the caller's stream; nothing allocates or synchronises,
// so a call can be captured in a CUDA graph.
#include <cub/block/block_reduce.cuh>
#include <stdexcept>
#include <string>

#include "bindings.h"
#include "entropy.h"

namespace masks {

constexpr int kWarp = 32, kBlock = 256, kReduceBlock = 512;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr int64_t kMaxBlocks = 1 << 20;

// Visits every word with kLanes neighbouring threads. Those of one word make the same number of turns.
template <int kLanes, class Visit>
__global__ void __launch_bounds__(kBlock) word_kernel(Shape shape, int blocks_per_mask, Visit visit) {
  for (int64_t block = blockIdx.x; block < shape.count * blocks_per_mask; block += gridDim.x) {
    const int index = int(block % blocks_per_mask) * (kBlock / kLanes) + threadIdx.x / kLanes;
    if (index >= shape.mask_words()) continue;
    visit(Site{block / blocks_per_mask, index / shape.row_words(), index % shape.row_words()}, threadIdx.x % kLanes);
  }
}

// One block a mask, in a fixed order, so that floating-point sums repeat exactly.
template <class Sum, class Add, class Use>
__global__ void __launch_bounds__(kReduceBlock) reduce_kernel(Shape shape, Add add, int parts, Use use) {
  using Reduce = cub::BlockReduce<Sum, kReduceBlock>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ cub::Uninitialized<Sum> total;
  for (int64_t n = blockIdx.x; n < shape.count; n += gridDim.x) {
    Sum sum;
    for (int index = threadIdx.x; index < shape.mask_words(); index += kReduceBlock)
      add(sum, Site{n, index / shape.row_words(), index % shape.row_words()});
    sum = Reduce(storage).Reduce(sum, [](const Sum& a, const Sum& b) { return a + b; });
    if (threadIdx.x == 0) total.Alias() = sum;
    __syncthreads();
    if (threadIdx.x < parts) use(total.Alias(), n, threadIdx.x);
    __syncthreads();
  }
}

template <bool kEntropy, class Pixel, class Take>
struct PackWord {
  Shape shape;
  const Pixel* pixels;
  Take take;

  __device__ void operator()(Site at, int lane) const {
    const Pixel* source = pixels + shape.first_pixel(at);
    const int count = shape.pixels_in(at.i);
    const Pixel low = lane < count ? source[lane] : Pixel{};
    const Pixel high = kWarp + lane < count ? source[kWarp + lane] : Pixel{};
    const Word low_bits = __ballot_sync(kAllLanes, is_foreground(low));
    const Word high_bits = __ballot_sync(kAllLanes, is_foreground(high));
    float sum = 0;
    if constexpr (kEntropy) {
      sum = entropy(low) + entropy(high);
      for (int offset = kWarp / 2; offset > 0; offset /= 2) sum += __shfl_down_sync(kAllLanes, sum, offset);
    }
    if (lane == 0) take(at, high_bits << kWarp | low_bits, sum);
  }
};

template <class Painter, class Pixel>
struct UnpackWord {
  Planes planes;
  Painter painter;
  Pixel* out;

  __device__ void operator()(Site at, int lane) const {
    const Word word = planes[at];
    Pixel* pixels = out + planes.shape.first_pixel(at);
    for (int bit = lane; bit < planes.shape.pixels_in(at.i); bit += kUnpackLanes)
      pixels[bit] = painter.flat(at.n, word >> bit & 1);
    // A thread overwrites only its own pixels, so the two writes cannot race.
    painter.paint_edges(at, Word{0x0101010101010101} << lane & planes.shape.inside(at.i), pixels);
  }

  // Eight floats fill a memory sector; more lanes would only repeat the search for edges.
  static constexpr int kUnpackLanes = 8;
};

template <class Visit>
struct VisitWord {
  Visit visit;
  __device__ void operator()(Site at, int) const { visit(at); }
};

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

class Cuda {
 public:
  Cuda(int device, uintptr_t stream) : device_(device), stream_(reinterpret_cast<cudaStream_t>(stream)) {
    check(cudaGetDevice(&previous_));
    if (device_ != previous_) check(cudaSetDevice(device_));
  }
  Cuda(const Cuda&) = delete;
  ~Cuda() {
    if (device_ != previous_) cudaSetDevice(previous_);
  }

  template <class Visit>
  void each_word(Shape shape, Visit visit) const {
    launch<1>(shape, VisitWord<Visit>{visit});
  }

  template <bool kEntropy, class Pixel, class Take>
  void pack(Shape shape, const Pixel* pixels, Take take) const {
    launch<kWarp>(shape, PackWord<kEntropy, Pixel, Take>{shape, pixels, take});
  }

  template <class Sum, class Add, class Use>
  void reduce(Shape shape, Add add, int parts, Use use) const {
    reduce_kernel<Sum><<<least(shape.count, kMaxBlocks), kReduceBlock, 0, stream_>>>(shape, add, parts, use);
    check(cudaGetLastError());
  }

  template <class Painter, class Pixel>
  void unpack(Planes planes, Painter painter, Pixel* out) const {
    using Unpack = UnpackWord<Painter, Pixel>;
    launch<Unpack::kUnpackLanes>(planes.shape, Unpack{planes, painter, out});
  }

 private:
  template <int kLanes, class Visit>
  void launch(Shape shape, Visit visit) const {
    const int words_per_block = kBlock / kLanes;
    const int blocks_per_mask = (shape.mask_words() + words_per_block - 1) / words_per_block;
    const unsigned blocks = least(shape.count * blocks_per_mask, kMaxBlocks);
    word_kernel<kLanes><<<blocks, kBlock, 0, stream_>>>(shape, blocks_per_mask, visit);
    check(cudaGetLastError());
  }

  int device_, previous_;
  cudaStream_t stream_;
};

}  // namespace masks

PYBIND11_MODULE(_masks_cuda, module) { masks::bind<masks::Cuda>(module); }
