// Python bindings. fapr_fast.ops checks and allocates every tensor, and passes its address, dtype, shape and strides.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "context.h"
#include "decode.h"
#include "gated_update.h"
#include "splines.h"
#include "stage.h"
#include "upsample_conv.h"

namespace py = pybind11;
using namespace fapr;

namespace {

Index integer_at(py::handle tuple, int index) { return PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), index)); }

}  // namespace

namespace pybind11::detail {

// (address, dtype)
template <>
struct type_caster<Elements> {
  PYBIND11_TYPE_CASTER(Elements, const_name("Elements"));
  bool load(handle source, bool) {
    if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != 2) return false;
    value = {reinterpret_cast<void*>(integer_at(source, 0)), Dtype(integer_at(source, 1))};
    return true;
  }
};

// (address, dtype, *shape, *strides), or None for no tensor.
template <>
struct type_caster<View> {
  PYBIND11_TYPE_CASTER(View, const_name("View"));
  bool load(handle source, bool) {
    if (source.is_none()) return true;
    if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != 10) return false;
    auto at = [&](int index) { return integer_at(source, index); };
    value = {{reinterpret_cast<void*>(at(0)), Dtype(at(1))}, at(2), at(3), at(4), at(5), at(6), at(7), at(8), at(9)};
    return true;
  }
};

}  // namespace pybind11::detail

namespace {

float* fp32(const Elements& elements) { return static_cast<float*>(elements.data); }

Input doubled(const View& x, const View& skip) { return {x, {}, true, skip}; }

// Calls work(norm) while the parameters' FP32 copies are alive.
template <class Work>
void with_norm(const View& x, Index groups, Elements weight, Elements bias, Elements statistics, Work work) {
  const auto weights = weight.as_floats(x.channels), biases = bias.as_floats(x.channels);
  work(Norm{x.channels, groups, weights.data(), biases.data(), static_cast<Statistics*>(statistics.data)});
}

}  // namespace

PYBIND11_MODULE(MODULE_NAME, module) {
  pool::join(module);
  module.attr("LANES") = L;
  auto def = [&](const char* name, auto function) {
    module.def(name, function, py::call_guard<py::gil_scoped_release>());
  };

  def("context", context);
  def("context_backward", [](View grad, View mask, Index radius, Elements area_grad, View grad_mask, int threads) {
    context_backward(grad, mask, radius, fp32(area_grad), grad_mask, threads);
  });
  def("moments", [](View mask, Elements means, int threads) { moments(mask, fp32(means), threads); });

  def("gated_update",
      [](Elements mask, Elements candidate, Elements pixel_gate, Elements sample_gate, View updated, int threads) {
        gated_update({mask, candidate, pixel_gate, sample_gate.as_floats(updated.samples).data()}, updated, threads);
      });
  def("gated_update_backward",
      [](View grad, std::array<Elements, 4> inputs, std::array<Elements, 4> grads, int threads) {
        gated_update_backward(grad, {inputs[0], inputs[1], inputs[2], inputs[3].as_floats(grad.samples).data()},
                              {grads[0], grads[1], grads[2], fp32(grads[3])}, threads);
      });

  def("group_norm_gelu",
      [](View x, Index groups, Elements weight, Elements bias, double eps, View y, Elements statistics, int threads) {
        with_norm(x, groups, weight, bias, statistics,
                  [&](const Norm& norm) { group_norm_gelu(x, norm, eps, y, threads); });
      });
  def("group_norm_gelu_backward",
      [](View grad, View x, Index groups, Elements weight, Elements bias, Elements statistics, View grad_x,
         Elements grad_weight, Elements grad_bias, int threads) {
        with_norm(x, groups, weight, bias, statistics, [&](const Norm& norm) {
          group_norm_gelu_backward(grad, x, norm, grad_x, fp32(grad_weight), fp32(grad_bias), threads);
        });
      });

  def("upsample_conv", [](View x, View skip, Elements weight, View y, int threads) {
    y.expect_writes();
    convolve(doubled(x, skip), {weight, x.channels + skip.channels}, y, {}, threads);
  });
  def("upsample_conv_backward", [](View grad, View x, View skip, Elements weight, View grad_x, View grad_skip,
                                   Elements grad_weight, int threads) {
    const Index inputs = x.channels + skip.channels;
    upsample_conv_backward(doubled(x, skip), {weight, inputs}, grad, grad_x, grad_skip, {grad_weight, inputs}, threads);
  });

  def("conv3x3", [](View x, Elements weight, View y, int threads) {
    y.expect_writes();
    convolve({x}, {weight, x.channels}, y, {}, threads);
  });
  def("conv3x3_backward", [](View grad, View x, Elements weight, View grad_x, Elements grad_weight, int threads) {
    add_weight_gradient({x}, grad, {grad_weight, x.channels}, threads);
    if (!grad_x.channels) return;
    grad_x.expect_writes();
    convolve({grad}, Weight{weight, x.channels}.transposed_from(0), grad_x, {}, threads);
  });

  def("splines", [](Elements x, Index rows, Index channels, Elements basis, int threads) {
    splines(fp32(x), rows, channels, fp32(basis), threads);
  });
  def("splines_backward", [](Elements grad, Elements x, Index rows, Index channels, Elements grad_x, int threads) {
    splines_backward(fp32(grad), fp32(x), rows, channels, fp32(grad_x), threads);
  });

  def("decode", [](std::vector<View> features, std::vector<Elements> parameters, std::vector<Index> widths,
                   Index groups, View logits, Elements saved,
                   int threads) { decode({features, parameters, widths, groups}, logits, fp32(saved), threads); });
  def("decode_backward", [](View grad, std::vector<View> features, std::vector<Elements> parameters,
                            std::vector<Index> widths, Index groups, Elements saved,
                            std::vector<Elements> grad_parameters, std::vector<View> grad_features, int threads) {
    decode_backward({features, parameters, widths, groups}, grad, fp32(saved), grad_parameters, grad_features, threads);
  });

  def("stage", [](View mask, Elements area, View decoded, Elements sample_gate, std::array<Elements, 8> heads,
                  Index width, bool removes, Index radius, std::array<View, 4> results, int threads) {
    stage(mask, area.as_floats(mask.samples).data(), decoded, sample_gate.as_floats(mask.samples).data(),
          {&heads[0], width}, {&heads[4], width}, removes, radius, {results[0], results[1], results[2], results[3]},
          threads);
  });
  def("head_backward",
      [](View grad, View maps, std::array<Elements, 4> head, Index width, View grad_maps, Elements grad_parameters,
         int threads) { head_backward(grad, maps, {head.data(), width}, grad_maps, fp32(grad_parameters), threads); });
}
