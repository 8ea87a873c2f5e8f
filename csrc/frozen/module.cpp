// Python bindings. fapr_fast.ops.frozen checks and allocates every tensor, and passes its address and shape.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "convolution.h"
#include "kan.h"
#include "resample.h"
#include "transformer.h"

namespace py = pybind11;
using namespace fapr;

namespace {

using Shape = std::array<Index, 4>;       // samples, channels, height, width
using MapsTuple = std::array<Index, 5>;   // address, samples, channels, height, width
using SweepTuple = std::array<Index, 4>;  // size, stride, padding, dilation

float* at(Index address) { return reinterpret_cast<float*>(address); }
Maps maps(const MapsTuple& t) { return {at(t[0]), t[1], t[2], t[3], t[4]}; }
Maps maps(Index address, const Shape& s) { return {at(address), s[0], s[1], s[2], s[3]}; }
Sweep sweep(const SweepTuple& t) { return {t[0], t[1], t[2], t[3]}; }

// All of a convolution's call but the addresses, which follow as the sources, any residual, and the result.
struct Geometry {
  Joined x;
  Output y;
};

Branch::Tensors tensors(const std::array<Index, 6>& addresses) {
  Branch::Tensors result;
  std::ranges::transform(addresses, result.begin(), at);
  return result;
}

}  // namespace

// Module-local, since the builds for several instruction sets may be loaded together.
PYBIND11_MODULE(MODULE_NAME, module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  pool::join(module);

  py::class_<Convolution>(module, "Convolution", py::module_local())
      .def(py::init([](int precision, Index tile, Index weight, Index bias, Index outputs, Index inputs,
                       SweepTuple down, SweepTuple along) {
        return new Convolution(Precision(precision), tile, at(weight), at(bias), outputs, inputs, sweep(down),
                               sweep(along));
      }))
      .def(
          "run",
          [](const Convolution& layer, const Geometry& geometry, const std::vector<Index>& addresses, int threads) {
            Joined x = geometry.x;
            for (size_t i = 0; i < x.sources.size(); ++i) x.sources[i].data = at(addresses.at(i));
            Output y = geometry.y;
            y.data = at(addresses.back()),
            y.residual = addresses.size() > x.sources.size() + 1 ? at(addresses.end()[-2]) : nullptr;
            layer(x, y, threads);
          },
          unlocked);

  py::class_<Geometry>(module, "Geometry", py::module_local())
      .def(py::init([](const std::vector<Shape>& sources, Index height, Index width, bool relu, Shape result) {
        Geometry geometry{{{}, height, width}, {maps(0, result), nullptr, relu ? 0 : -INFINITY}};
        for (const Shape& shape : sources) geometry.x.sources.push_back(maps(0, shape));
        return geometry;
      }));

  py::class_<TransformerBlock>(module, "TransformerBlock", py::module_local())
      .def(
          py::init([](int precision, Index width, std::array<Index, 6> attention, std::array<Index, 6> mlp, float eps) {
            return new TransformerBlock(Precision(precision), width, tensors(attention), tensors(mlp), eps);
          }))
      .def(
          "run",
          [](const TransformerBlock& block, Index x, Index samples, Index tokens, Index y, int threads) {
            block(at(x), samples, tokens, at(y), threads);
          },
          unlocked);

  py::class_<KanRound>(module, "KanRound", py::module_local())
      .def(py::init([](int precision, Index channels, Index functions, Index edges, Index filters, Index bias) {
        return new KanRound(Precision(precision), channels, functions, at(edges), at(filters), at(bias));
      }))
      .def(
          "run", [](const KanRound& round, MapsTuple x, MapsTuple y, int threads) { round(maps(x), maps(y), threads); },
          unlocked);

  module.def("stalled_seconds", [] { return stalled_seconds; });
  module.def("set_threads", pool::resize);
  module.def("first_bytes", [](const std::vector<Index>& addresses, const std::vector<Index>& counts) {
    std::string bytes;
    for (size_t i = 0; i < addresses.size(); ++i)
      bytes.append(reinterpret_cast<const char*>(addresses[i]), counts.at(i));
    return py::bytes(bytes);
  });
  module.def(
      "join_normalised",
      [](const std::vector<Index>& addresses, Index tokens, Index width, float eps, Index y, int threads) {
        std::vector<const float*> sources;
        std::ranges::transform(addresses, std::back_inserter(sources), at);
        join_normalised(sources, tokens, width, eps, at(y), threads);
      },
      unlocked);
  module.def(
      "resample",
      [](MapsTuple x, float lowest, float highest, MapsTuple y, int threads) {
        resample(maps(x), lowest, highest, maps(y), threads);
      },
      unlocked);
  module.def(
      "interleave",
      [](Index x, bool grey, const std::vector<std::array<float, 2>>& affines, MapsTuple y, int threads) {
        interleave(at(x), grey, affines, maps(y), threads);
      },
      unlocked);
  module.def(
      "max_pool",
      [](Shape x, SweepTuple window, Shape y, std::array<Index, 2> addresses, int threads) {
        max_pool(maps(addresses[0], x), sweep(window), maps(addresses[1], y), threads);
      },
      unlocked);
  module.def(
      "double_and_add",
      [](MapsTuple x, Index skip, MapsTuple y, int threads) { double_and_add(maps(x), at(skip), maps(y), threads); },
      unlocked);
}
