// The Python functions of both modules. Python has checked and allocated everything, and passes addresses.
//
// A Device is built from two integers and runs four kinds of step, each finishing before the next begins:
//   pack<kEntropy>(shape, pixels, take)   take(site, word, summed entropy) for every word
//   each_word(shape, visit)               visit(site) for every word, concurrently
//   reduce<Sum>(shape, add, parts, use)   add(sum, site) over each mask, then use(sum, n, part) for each part
//   unpack(planes, painter, out)          writes painter.flat for every pixel, then lets it paint_edges
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "corrupt.h"
#include "descriptors.h"

namespace masks {

using Address = uintptr_t;
using Target = std::tuple<int, uintptr_t>;
using Sizes = std::tuple<int64_t, int, int>;
using Options = std::tuple<uint64_t, int, float, int, int>;

template <class T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class Struct, class Tuple>
Struct from(const Tuple& fields) {
  return std::apply([](auto... field) { return Struct{field...}; }, fields);
}

template <class Use>
void with_pixels(Address address, bool bytes, Use use) {
  bytes ? use(pointer<const uint8_t>(address)) : use(pointer<const float>(address));
}

template <class Device>
void bind(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
  module.def("plan_scratch_bytes", [](Sizes sizes) { return from<Shape>(sizes).words() * sizeof(Word); });
  module.def("corrupt_scratch_bytes", [](Sizes sizes) { return corrupt_scratch_bytes(from<Shape>(sizes)); });
  module.def("descriptors_scratch_bytes", [](Sizes sizes) { return descriptors_scratch_bytes(from<Shape>(sizes)); });
  module.def("largest_component_scratch_bytes",
             [](Sizes sizes) { return largest_component_scratch_bytes(from<Shape>(sizes)); });
  module.def(
      "plan",
      [](Target target, Sizes sizes, Address scratch, Address out, Address truth, bool bytes, Options options) {
        with_pixels(truth, bytes, [&](auto* pixels) {
          const Planes planes = {pointer<Word>(scratch), from<Shape>(sizes)};
          draw_plans(from<Device>(target), pixels, from<Settings>(options), pointer<Plan>(out), planes);
        });
      },
      unlocked);
  module.def(
      "corrupt",
      [](Target target, Sizes sizes, Address scratch, Address out, Address truth, bool bytes, Options options) {
        with_pixels(truth, bytes, [&](auto* pixels) {
          corrupt(from<Device>(target), from<Shape>(sizes), pixels, from<Settings>(options), pointer<float>(out),
                  pointer<Word>(scratch));
        });
      },
      unlocked);
  module.def(
      "descriptors",
      [](Target target, Sizes sizes, Address scratch, Address out, Address before, Address after) {
        descriptors(from<Device>(target), from<Shape>(sizes), pointer<float>(before), pointer<float>(after),
                    pointer<float>(out), pointer<Word>(scratch));
      },
      unlocked);
  module.def(
      "largest_component",
      [](Target target, Sizes sizes, Address scratch, Address out, Address mask, bool bytes) {
        with_pixels(mask, bytes, [&](auto* pixels) {
          largest_component(from<Device>(target), from<Shape>(sizes), pixels, pointer<uint8_t>(out),
                            pointer<Word>(scratch));
        });
      },
      unlocked);
}

}  // namespace masks
