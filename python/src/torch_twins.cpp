// The usual calls of wavesmith.torch and of `ops.quantized_linear`, with no Python on the way. Each gives
// None for any other call, which then takes the general way.

#include <algorithm>
#include <array>

#include "operator_call.hpp"
#include "pytorch.hpp"
#include "repeated_calls.hpp"

namespace wavesmith::python {
namespace {

// It has the operator's tensors in the order of `names`, and then its attributes.
template <std::size_t tensors, std::size_t count>
class Twin {
 public:
  Twin(const char* op, const std::array<const char*, count>& names) : op_(operator_named(op)) {
    for (std::size_t i = 0; i < count; ++i) places_[i] = op_.signature.index_of(names[i]);
  }

  // `run` gets the call and the tensors' arrays. They lie on one GPU, or on the host, where `simulator` runs
  // them.
  // `choice` is whatever else `run` depends on.
  template <typename Run>
  nb::object operator()(const std::array<nb::handle, count>& given, std::int64_t choice, nb::handle simulator,
                        const Run& run) const {
    const auto given_tensors = std::span(given).first(tensors);
    if (given[0].is_none() || !are_plain_pytorch(given_tensors)) return nb::none();
    const nb::handle device = is_on_host(given[0]) ? simulator : nb::none();
    std::string key = RepeatedCalls::key_of(given_tensors, std::span(given).subspan(tensors));
    if (!key.empty()) {
      key += std::to_string(choice);
      if (!device.is_none()) key += nb::str(device).c_str();
    }
    const auto tensor_places = std::span(places_).first(tensors);
    if (nb::object result = repeated_->run(key, given_tensors, tensor_places, device); result.is_valid())
      return result;

    Request request(op_);
    request.is_plain_pytorch = true;
    request.device = device;
    for (std::size_t i = 0; i < count; ++i) {
      if (!given[i].is_none()) request.given[places_[i]] = given[i];
    }
    OperatorCall call(request);
    std::array<Array*, tensors> arrays{};
    for (std::size_t i = 0; i < tensors; ++i) arrays[i] = call.array(places_[i]);
    nb::object result = std::apply([&](auto*... each) { return run(call, each...); }, arrays);
    repeated_->remember(key, call, tensor_places, result);
    return result;
  }

 private:
  const Operator& op_;
  std::array<int, count> places_{};
  std::shared_ptr<RepeatedCalls> repeated_ = std::make_shared<RepeatedCalls>();
};

nb::object quick_linear(nb::handle input, nb::handle weight, nb::handle bias, nb::handle simulator) {
  static const Twin<3, 3> twin("gemm", {"a", "b", "bias"});
  return twin({input, weight, bias}, 0, simulator,
              [](OperatorCall& call, Array* a, Array* b, Array* added) -> nb::object {
                const bool has_one_type = b != nullptr && b->element == a->element &&
                                          (added == nullptr || added->element == a->element);
                if (!has_one_type || b->rank() != 2 || !is_float(a->element) || is_fp8(a->element))
                  return nb::none();
                std::ranges::reverse(b->extents);
                std::ranges::reverse(b->strides);
                return run_gemm(call);
              });
}

nb::object quick_quantized_linear(nb::handle x, nb::handle words, nb::handle bias, nb::handle n,
                                  std::int64_t k, const nb::dict& format, nb::handle constant_weights,
                                  nb::handle device) {
  static const Twin<3, 10> twin("quantized_linear",
                                {"x", "packed", "bias", "out_features", "constant_weights", "weight_format",
                                 "group_size", "scale_dtype", "zero_points", "act_order"});
  if (!is_pytorch_tensor(x)) return nb::none();
  const std::array<nb::object, 5> held = {format["weight_format"], format["group_size"],
                                          format["scale_dtype"], format["zero_points"], format["act_order"]};
  return twin({x, words, bias, n, constant_weights, held[0], held[1], held[2], held[3], held[4]}, k, device,
              [&](OperatorCall& call, Array* input, Array* packed, Array* /*bias*/) -> nb::object {
                if (input->rank() == 0 || input->extents.back() != k || packed == nullptr ||
                    packed->rank() != 1 || bit_width(input->element) != 16)
                  return nb::none();
                return call.run();
              });
}

constexpr std::array attention_arguments = {"q",
                                            "k",
                                            "v",
                                            "mask",
                                            "sinks",
                                            "causal",
                                            "causal_alignment",
                                            "scale",
                                            "soft_cap",
                                            "window_before",
                                            "window_after"};

nb::object quick_attention(const nb::tuple& arguments, bool enable_gqa, nb::handle simulator) {
  static const Twin<5, attention_arguments.size()> twin("attention", attention_arguments);
  std::array<nb::handle, attention_arguments.size()> given;
  for (std::size_t i = 0; i < given.size(); ++i) given[i] = arguments[i];
  return twin(given, static_cast<int>(enable_gqa), simulator,
              [&](OperatorCall& call, Array* q, Array* k, Array* v, Array* mask, Array* sinks) -> nb::object {
                const auto is_usual = [](const Array* one) {
                  return one != nullptr && one->rank() == 4 && one->strides[3] == 1 &&
                         one->extents[3] % 8 == 0 && bit_width(one->element) == 16;
                };
                if (!is_usual(q) || !is_usual(k) || !is_usual(v) ||
                    !std::equal(k->extents.begin(), k->extents.end() - 1, v->extents.begin()) ||
                    q->extents[0] != k->extents[0] || (!enable_gqa && q->extents[1] != k->extents[1]) ||
                    (mask != nullptr && mask->rank() > 4) || (sinks != nullptr && !sinks->is_contiguous()))
                  return nb::none();
                if (q->strides[1] >= q->strides[2]) return call.run();
                // As PyTorch's, so that the usual `transpose(1, 2).reshape(...)` copies nothing.
                const std::int64_t value_dim = v->extents[3];
                const std::int64_t token_stride = q->extents[1] * value_dim;
                return call.run({q->extents[2] * token_stride, value_dim, token_stride, 1});
              });
}

void bind_quick_norm(nb::module_& m, const char* op) {
  const auto quick = [twin = Twin<3, 4>(op, {"x", "weight", "bias", "epsilon"})](
                         nb::handle input, nb::handle normalized_shape, nb::handle weight, nb::handle bias,
                         nb::handle epsilon, nb::handle simulator) -> nb::object {
    Sizes shape;
    if (!nb::try_cast(normalized_shape, shape) || shape.size() != 1) return nb::none();
    const auto is_usual = [&](const Array* vector) {
      return vector == nullptr || (vector->extents == shape && vector->strides[0] == 1);
    };
    return twin({input, weight, bias, epsilon}, shape[0], simulator,
                [&](OperatorCall& call, Array* x, Array* gain, Array* shift) -> nb::object {
                  if (x->rank() == 0 || x->extents.back() != shape[0] || x->strides.back() != 1 ||
                      !is_float(x->element) || is_fp8(x->element) || x->element == f64 || !is_usual(gain) ||
                      !is_usual(shift))
                    return nb::none();
                  return call.run();
                });
  };
  m.def(("_quick_" + std::string(op)).c_str(), quick, "input"_a.none(), "normalized_shape"_a,
        "weight"_a.none(), "bias"_a.none(), "epsilon"_a, "simulator"_a, AwaitedAtExit());
}

}  // namespace

void bind_torch_twins(nb::module_& m) {
  m.def("_quick_linear", &quick_linear, "input"_a.none(), "weight"_a.none(), "bias"_a.none(), "simulator"_a,
        AwaitedAtExit());
  m.def("_quick_quantized_linear", &quick_quantized_linear, "x"_a.none(), "words"_a, "bias"_a.none(), "n"_a,
        "k"_a, "format"_a, "constant_weights"_a.none(), "device"_a.none(), AwaitedAtExit());
  m.def("_quick_attention", &quick_attention, "arguments"_a, "enable_gqa"_a, "simulator"_a, AwaitedAtExit());
  for (const char* op : {"rms_norm", "layer_norm"}) bind_quick_norm(m, op);
}

}  // namespace wavesmith::python
